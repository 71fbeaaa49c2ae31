"""One node: its devices, its processes, and the reflex that pauses jobs for requests."""
