"""A pool of nodes in a Kubernetes cluster. The chart sets what its pods look like."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from tidelane.model.hardware import known_memory_mib
from tidelane.model.specs.fields import Nanoseconds, Text
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.units import MINUTE, SECOND


class KubernetesPoolSpec(PoolSpec):
    ANCHORS = ("kubeconfig", "context", "namespace")

    provider: Literal["kubernetes"]
    lead_time: Nanoseconds = 5 * SECOND
    start_timeout: Nanoseconds = 5 * MINUTE
    kubeconfig: Text | None = None
    """A file on the server. Without one, the cluster that the server runs in."""
    context: Text | None = None
    """A context of the kubeconfig, if not its current one."""
    namespace: Annotated[Text, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")] = "tidelane-work"
    """Where holders and the pods of specs go; the chart's `workNamespace`."""
    node_prefix: Annotated[Text, Field(pattern=r"^(\w[\w.-]{0,31})?$")] = ""
    """Goes before its nodes' names, where two clusters use the same ones."""
    autoscale: bool = False
    """Work that finds no room makes the cluster's autoscaler add nodes."""
    passthrough_gpus: dict[Text, Text] = Field(default_factory=dict)
    """The GPU model behind each `deviceName` of virtual machines, where that does not tell it."""

    @field_validator("passthrough_gpus")
    @classmethod
    def _names_models(cls, models: dict[str, str]) -> dict[str, str]:
        for resource, model in models.items():
            if "/" not in resource or resource == "nvidia.com/gpu":
                raise ValueError(
                    f"{resource[:64]!r} is not a resource for virtual machines alone. "
                    'Write it like "nvidia.com/pgpu: H100".'
                )
            if not (re.fullmatch(r"[\w .+-]{1,59}", model) and known_memory_mib(model)):
                raise ValueError(
                    f'{model[:64]!r} is not a known model. Add its memory, like "A10Q12 12GB".'
                )
        return models

    @property
    def autoscaled(self) -> bool:
        return self.autoscale
