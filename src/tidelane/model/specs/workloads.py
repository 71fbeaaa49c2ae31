"""Specs of the two kinds of work: jobs, which end, and services, which answer requests."""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from tidelane.model.amounts import Span
from tidelane.model.errors import Problem, Refused
from tidelane.model.specs.arrays import ArrayFields
from tidelane.model.specs.base import Spec
from tidelane.model.specs.batch import BatchSettings, array_indexes
from tidelane.model.specs.container import ContainerFields
from tidelane.model.specs.dataset import BucketLocation, DatasetNames
from tidelane.model.specs.fields import (
    Command,
    Count,
    GpuAmount,
    Mebibytes,
    Milli,
    Name,
    Nanoseconds,
    Range,
    Text,
    Texts,
    Variable,
)
from tidelane.model.specs.node_choice import NodeChoiceFields
from tidelane.model.specs.notify import Notify
from tidelane.model.specs.rollout import RolloutStrategy
from tidelane.model.specs.scaling import ScalingFields
from tidelane.model.specs.simulation import JobSimulation, ServiceSimulation
from tidelane.model.specs.timing import TimingFields
from tidelane.model.specs.upload import OutputPaths, UploadFields
from tidelane.model.units import MINUTE, SECOND

Tier = Literal["online", "offline"]
EDITABLE = ("priority", "queue", "max_duration", "begin", "retries")
"""The fields of a job that can be changed in place."""


class WorkloadSpec(UploadFields, ContainerFields, Spec):
    run: Command | None = None
    """A shell line, or a list of arguments."""
    setup: Text | None = None
    """A shell line that runs first, in the same shell."""
    workdir: Text | None = None
    """Where it runs. The default is the folder of the spec file."""
    env: dict[Variable, Text] = Field(default_factory=dict)
    secrets: dict[Variable, Name] = Field(default_factory=dict)
    """Variables to fill from stored secrets, as `VARIABLE: secret-name`."""
    data: DatasetNames = ()
    """The data sets and models that it reads. Each one's folder is in `TIDELANE_DATA_NAME`."""
    labels: dict[Text, Text] = Field(default_factory=dict)
    preset: Name | None = None
    """A named size that fills in gpu, cpu and memory."""
    gpu: GpuAmount | None = None
    """GPUs per node: `8`, `0.5`, `H100:8` or `H100|H200:8`."""
    gpu_memory: Mebibytes | None = None
    """Memory per GPU. The default is its share of the card; without gpu it asks for that share."""
    cpu: Milli = 0
    """Cores to book per node."""
    memory: Mebibytes = 0
    """Host memory to book per node."""
    resources: dict[Name, Count] = Field(default_factory=dict)
    """Named resources to book per node, such as `{qpu: 1}`."""
    selector: dict[Text, Text] = Field(default_factory=dict)
    """Labels that its nodes must have."""
    nodes: Range = Span(1, 1)
    """The nodes of a job or of one replica, which start together. A job's range is elastic."""
    within: Text | None = None
    """A label whose value all its nodes must share."""
    prefer_within: Text | None = None
    """A label whose value its nodes share if they can."""
    queue: Name = "default"
    priority: Annotated[int, Field(ge=-(10**9), le=10**9, strict=True)] = 0
    """Higher goes first and may preempt lower."""
    tier: Tier = "offline"
    """Online work outranks all offline work."""
    preemption: Literal["suspend", "evict", "never"] = "suspend"
    """How it gives way: by the cheapest rung, only by eviction, or not at all."""
    offload: Literal["torch", "vmm", "driver", "vllm", "sglang", "none"] = "none"
    """How its GPU state moves to host memory."""
    grace: Nanoseconds = 30 * SECOND
    """The time from SIGTERM to SIGKILL."""

    @field_validator("gpu_memory")
    @classmethod
    def _is_some_memory(cls, mib: int | None) -> int | None:
        if mib == 0:
            raise ValueError("it is zero. Leave it out to get the GPU's share of the card.")
        return mib

    @field_validator("nodes")
    @classmethod
    def _has_a_node(cls, nodes: Span) -> Span:
        if nodes.min < 1:
            raise ValueError("it needs at least one node. Write 1, or for a job a range like 1..4.")
        return nodes

    def check_runnable(self) -> None:
        if self.run is None and self.image is None:
            raise Refused(Problem('it is missing. Add a line like "run: python main.py".', "run"))


class JobSpec(NodeChoiceFields, ArrayFields, TimingFields, WorkloadSpec):
    type: Literal["job"] = "job"
    offload: Literal["torch", "vmm", "driver", "none"] = "none"
    """How its GPU state moves to host memory."""
    max_duration: Nanoseconds | None = None
    """Its time limit. With one, it may start ahead of a larger job that it will not delay."""
    retries: Count = 0
    """How often it runs again after failing. Evictions do not count."""
    after: Texts = ()
    """Jobs that must succeed first."""
    after_any: Texts = ()
    """Jobs that must end first, in any way."""
    after_failure: Texts = ()
    """Jobs that must fail first."""
    outputs: OutputPaths = ()
    """Files, folders or patterns in its workdir that are kept when it ends, for `tidelane cp`."""
    checkpoints: BucketLocation | None = None
    """`s3://bucket/prefix`, through which `TIDELANE_CHECKPOINT_DIR` follows it to any node."""
    notify: Notify | None = None
    """A webhook or e-mail for when it ends, fails or is evicted."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """A port of the job that gets an authenticated URL."""
    idle_timeout: Nanoseconds | None = None
    """Makes it interactive: it starts ahead of batch work, and ends after idling this long."""
    slurm: BatchSettings | None = None
    """Makes `run` a Slurm script, which runs on the first node and has `srun`."""
    simulate: JobSimulation | None = None

    @field_validator("after", "after_any", "after_failure")
    @classmethod
    def _runs_once(cls, jobs: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if jobs and info.data.get("cron"):
            raise ValueError("a job on a schedule cannot wait for others. Remove this, or cron.")
        return jobs

    def all_indexes(self) -> Sequence[int]:
        if self.array and self.slurm and self.slurm.array:
            return array_indexes(self.slurm.array)
        return super().all_indexes()


class ServiceSpec(ScalingFields, WorkloadSpec):
    type: Literal["service"] = "service"
    tier: Tier = "online"
    """Online work outranks all offline work."""
    health: Annotated[Text, Field(pattern=r"^/[!-~]*$")] | None = None
    """A path that answers 2xx when a replica is ready. Without one, an open port is enough."""
    auth: bool = True
    """False opens its gateway URL to anyone."""
    models: Texts = ()
    """The names under which it answers at the gateway's own `/v1`, LoRA adapters included."""
    model_aliases: dict[Text, Text] = Field(default_factory=dict)
    """More names at `/v1`, as `alias: model`. Its replicas are asked for the model."""
    start_timeout: Nanoseconds = 15 * MINUTE
    """How long a replica may take to become ready."""
    queue_timeout: Nanoseconds = 2 * MINUTE
    """How long a request may wait for a replica."""
    request_timeout: Annotated[Nanoseconds, Field(gt=0)] = 10 * MINUTE
    """How long an exchange may make no progress, in either direction."""
    drain_timeout: Nanoseconds = 15 * MINUTE
    """How long a replica that must stop may take to finish its requests."""
    deadline: Nanoseconds = 10 * SECOND
    """How soon it needs a GPU back. A job that cannot offload in that time is evicted."""
    rollout: RolloutStrategy = Field(default_factory=RolloutStrategy)
    """How an update is rolled out, and when it is rolled back."""
    simulate: ServiceSimulation | None = None

    @field_validator("models", "model_aliases")
    @classmethod
    def _names_models(cls, names: Collection[str]) -> Collection[str]:
        for name in (*names, *names.values()) if isinstance(names, dict) else names:
            if not (0 < len(name) <= 256 and name.isprintable()):
                raise ValueError(f"{name[:40]!r} cannot name a model. Use 1 to 256 characters.")
        return names

    @field_validator("model_aliases")
    @classmethod
    def _is_not_chained(cls, aliases: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        for alias, model in aliases.items():
            if alias in info.data.get("models", ()):
                raise ValueError(f'"{alias}" is in models too. Keep it in one of the two.')
            if model in aliases:
                raise ValueError(f'"{model}" is an alias itself. Name the model behind it.')
        return aliases

    def served_models(self) -> dict[str, str]:
        """Each of its names at `/v1`, with the name by which its replicas know that model."""
        return {name: name for name in self.models} | self.model_aliases

    @field_validator("nodes")
    @classmethod
    def _is_not_elastic(cls, nodes: Span) -> Span:
        if nodes.min != nodes.max:
            raise ValueError(
                f'a replica has a fixed size. Write "nodes: {nodes.max}", and vary its replicas.'
            )
        return nodes
