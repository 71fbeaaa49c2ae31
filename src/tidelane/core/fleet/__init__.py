"""Deciding when to get nodes and when to give them back."""
