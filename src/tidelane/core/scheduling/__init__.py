"""The scheduling cycle: which job goes next, and what is reserved for one that cannot start."""
