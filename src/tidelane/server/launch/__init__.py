"""Turning an allocation into the command and environment that its agent starts."""
