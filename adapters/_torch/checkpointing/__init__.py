"""`gb.checkpointing` for torch's own autograd."""
