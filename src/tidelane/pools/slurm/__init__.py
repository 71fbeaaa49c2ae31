"""Nodes borrowed from Slurm: a pilot job holds them, and runs the agent on each."""

from tidelane.pools.slurm.provider import SlurmPool as open_pool

__all__ = ["open_pool"]
