"""One function for each kind of event. Importing a module registers its handlers."""

from tidelane.core.dispatch import handle
from tidelane.core.handlers import applying, hosting, nodes, observations, pools, workloads

__all__ = ["applying", "handle", "hosting", "nodes", "observations", "pools", "workloads"]
