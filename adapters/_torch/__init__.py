"""Everything that gradbridge knows about PyTorch."""
