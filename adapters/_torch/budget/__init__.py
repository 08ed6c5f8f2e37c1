"""`gb.memory_budget` for torch: measuring a step, and running it within a budget."""
