"""High availability: one server leads, and the others stand by."""
