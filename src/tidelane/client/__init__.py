"""Talking to a server: the Python client, and the link that agents and gateways keep."""
