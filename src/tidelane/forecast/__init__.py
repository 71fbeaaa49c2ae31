"""Demand history into a prediction, which reaches the core as an event."""
