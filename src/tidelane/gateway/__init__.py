"""Routing requests to replicas, and counting demand."""
