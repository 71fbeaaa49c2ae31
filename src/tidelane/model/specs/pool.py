"""A source of nodes. The fields that belong to one provider are in a file of their own."""

from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from tidelane.model.amounts import MAX_SPAN, Span
from tidelane.model.errors import Problem, Refused
from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import (
    Count,
    GpuAmount,
    Mebibytes,
    Milli,
    Nanoseconds,
    Range,
    Section,
    Text,
)
from tidelane.model.specs.node import PowerFields
from tidelane.model.specs.pool_ec2 import Ec2Fields, Price
from tidelane.model.specs.pool_hosts import HostsFields
from tidelane.model.specs.pool_kubernetes import KubernetesFields
from tidelane.model.specs.pool_slurm import SlurmFields
from tidelane.model.units import DAY, MINUTE, SECOND, roughly

OWN_FIELDS: dict[str, type[Section]] = {
    "hosts": HostsFields,
    "kubernetes": KubernetesFields,
    "slurm": SlurmFields,
    "ec2": Ec2Fields,
}
_ALL = Span(0, MAX_SPAN)
_DEFAULTS: dict[str, dict[str, Any]] = {
    "hosts": {"nodes": _ALL, "lead_time": 5 * MINUTE, "start_timeout": 15 * MINUTE},
    "kubernetes": {"nodes": _ALL, "lead_time": 5 * SECOND, "start_timeout": 5 * MINUTE},
    "slurm": {"nodes": Span(0, 1), "lead_time": MINUTE, "start_timeout": DAY},
    "ec2": {"nodes": Span(0, 1), "lead_time": 5 * MINUTE, "start_timeout": 20 * MINUTE},
}
_REQUIRED = {"ec2": ("instance_type", "image")}
_ANCHORS = ("provider", "region", "profile", "kubeconfig", "context", "namespace", "ssh", "login")


def _by_provider(field: str) -> Any:
    return Field(default_factory=lambda given: _DEFAULTS[given.get("provider", "hosts")][field])


class PoolFields(PowerFields, Spec):
    type: Literal["pool"] = "pool"
    provider: Literal["hosts", "kubernetes", "slurm", "ec2"]
    nodes: Range = _by_provider("nodes")
    """The minimum and maximum number of nodes that it holds."""
    reserve: Count = 0
    """Idle nodes to keep ready."""
    idle_timeout: Nanoseconds = 10 * MINUTE
    """How long a node must be surplus before it is given back."""
    price: Price = 0
    """Per GPU-hour."""
    patience: Nanoseconds = 0
    """How long offline work waits for other nodes before one is added here."""
    online_only: bool = False
    """Only online work makes it add a node."""
    lead_time: Nanoseconds = _by_provider("lead_time")
    """The usual time from asking for a node to its joining."""
    start_timeout: Nanoseconds = _by_provider("start_timeout")
    """A node that has not joined by then is given back."""
    max_duration: Nanoseconds | None = None
    """How long each node is kept at most, counted from when it joins."""
    lease: Nanoseconds | None = None
    """A node that is cut off for this long ends its work, which is then queued again."""
    gpu: GpuAmount | None = None
    """What each node has, where the provider cannot tell."""
    gpu_memory: Mebibytes | None = None
    cpu: Milli | None = None
    memory: Mebibytes | None = None
    labels: dict[Text, Text] = Field(default_factory=dict)
    """Labels of its nodes."""
    shared_files: bool = Field(default_factory=lambda given: given.get("provider") != "ec2")
    """False if its nodes lack users' folders, so that workdirs are uploaded."""
    emulate_gpus: bool = False
    """Its agents emulate their GPUs, for test beds that have none."""

    @field_validator("lease")
    @classmethod
    def _outlasts_a_hiccup(cls, lease_ns: int | None) -> int | None:
        if lease_ns is not None and lease_ns < 10 * SECOND:
            raise ValueError("a short stall would end all work. Write at least 10s.")
        return lease_ns


class PoolSpec(KubernetesFields, SlurmFields, Ec2Fields, HostsFields, PoolFields):
    @field_validator("*")
    @classmethod
    def _is_the_providers(cls, value: object, info: ValidationInfo) -> object:
        provider, field = info.data.get("provider"), info.field_name
        owners = [name for name, own in OWN_FIELDS.items() if field in own.model_fields]
        if provider and owners and provider not in owners and field not in PoolFields.model_fields:
            raise ValueError(f"it is for {' and '.join(owners)} pools, not {provider}. Remove it.")
        return value

    @property
    def borrows(self) -> bool:
        """Whether its nodes are someone else's, and take work only while they are lent."""
        return self.provider != "hosts"

    @property
    def elastic(self) -> bool:
        return self.borrows or bool(self.bmc)

    @property
    def anchors(self) -> dict[str, object]:
        """The fields that say where its machines are. Changing one would lose them."""
        return {field: getattr(self, field, None) for field in _ANCHORS}

    def check_runnable(self) -> None:
        required = ("bmc_password_file",) if self.bmc else _REQUIRED.get(self.provider, ())
        if missing := [field for field in required if not getattr(self, field)]:
            raise Refused(*(Problem("it is missing. Add it.", field) for field in missing))
        self.check_bmcs()
        if "lead_time" in self.model_fields_set and self.lead_time > self.start_timeout:
            message = (
                f"it is above start_timeout ({roughly(self.start_timeout)}), so every node would "
                "go back before it joins. Raise start_timeout."
            )
            raise Refused(Problem(message, "lead_time"))
