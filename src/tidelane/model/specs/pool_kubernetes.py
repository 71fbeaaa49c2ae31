"""The fields of a `kubernetes` pool. The chart sets what its pods look like."""

from typing import Annotated

from pydantic import Field

from tidelane.model.specs.fields import Section, Text


class KubernetesFields(Section):
    kubeconfig: Text | None = None
    """kubernetes: a file on the server. Without one, the cluster that the server runs in."""
    context: Text | None = None
    """kubernetes: a context of the kubeconfig, if not its current one."""
    namespace: Annotated[Text, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")] = "tidelane-work"
    """kubernetes: where holders and the pods of specs go; the chart's `workNamespace`."""
    node_prefix: Annotated[Text, Field(pattern=r"^(\w[\w.-]{0,31})?$")] = ""
    """kubernetes: goes before its nodes' names, where two clusters use the same ones."""
    autoscale: bool = False
    """kubernetes: work that finds no room makes the cluster's autoscaler add nodes."""
