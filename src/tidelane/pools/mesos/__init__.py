"""Nodes that are borrowed from the offers of Apache Mesos."""

from tidelane.pools.mesos.framework import Framework as open_pool

__all__ = ["open_pool"]
