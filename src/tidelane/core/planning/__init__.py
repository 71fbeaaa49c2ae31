"""Who goes next, and who gives way."""
