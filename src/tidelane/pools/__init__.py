"""Launching nodes and terminating them. A provider is the module that has its name."""
