"""Applying specs: what is refused, what gets a warning, and what is pruned."""
