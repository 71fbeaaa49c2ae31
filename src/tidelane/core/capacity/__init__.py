"""How many replicas each service gets."""
