"""The fields of Kubernetes objects that Tidelane reads."""

import re
from decimal import ROUND_CEILING, Decimal
from functools import lru_cache
from typing import Any

from msgspec import Struct, field

from tidelane.pools.kubernetes import label_keys

PODS, NODES, NAMESPACES = "/api/v1/pods", "/api/v1/nodes", "/api/v1/namespaces"
VIRTUAL_MACHINE_INSTANCE = "VirtualMachineInstance"
Json = dict[str, Any]

_SCALES = {"": Decimal(1), "n": Decimal("1e-9"), "u": Decimal("1e-6"), "m": Decimal("1e-3")}
_SCALES |= {unit: Decimal(1000 ** (i + 1)) for i, unit in enumerate("kMGTPE")}
_SCALES |= {f"{unit}i": Decimal(1024 ** (i + 1)) for i, unit in enumerate("KMGTPE")}


@lru_cache(maxsize=1024)
def milli(quantity: str) -> int:
    """Thousandths of a quantity such as `500m`, `2Gi` or `1e3`."""
    match = re.fullmatch(r"([+-]?[\d.]+(?:[eE][+-]?\d+)?)(\w*)", quantity)
    assert match, "the API server has checked it"
    return int((Decimal(match[1]) * _SCALES[match[2]] * 1000).to_integral(ROUND_CEILING))


def mebibytes(milli_bytes: int) -> int:
    return -(-milli_bytes // (1000 << 20))


def pods_in(namespace: str) -> str:
    return f"{NAMESPACES}/{namespace}/pods"


class ApiStruct(Struct, frozen=True, rename="camel", gc=False):
    pass


class Owner(ApiStruct, frozen=True):
    kind: str = ""
    uid: str = ""
    name: str = ""


class Metadata(ApiStruct, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = "0"
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    finalizers: tuple[str, ...] = ()


class Object(ApiStruct, frozen=True):
    metadata: Metadata = Metadata()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def version(self) -> int:
        return int(self.metadata.resource_version)

    @property
    def terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    def owner(self, kind: str) -> Owner | None:
        return next((each for each in self.metadata.owner_references if each.kind == kind), None)


class Condition(ApiStruct, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""


class Resources(ApiStruct, frozen=True):
    requests: dict[str, str] = {}


class ContainerPort(ApiStruct, frozen=True):
    container_port: int
    name: str = ""


class Container(ApiStruct, frozen=True):
    name: str = ""
    image: str = ""
    resources: Resources = Resources()
    restart_policy: str = ""
    ports: tuple[ContainerPort, ...] = ()
    readiness_probe: Json | None = None


class Named(ApiStruct, frozen=True):
    name: str


class Volume(ApiStruct, frozen=True):
    persistent_volume_claim: Json | None = None


class PodSpec(ApiStruct, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources = Resources()
    """Of the pod as a whole, in place of its containers' sum."""
    overhead: dict[str, str] = {}
    node_name: str = ""
    host_network: bool = False
    node_selector: dict[str, str] = {}
    affinity: Json = {}
    topology_spread_constraints: tuple[Json, ...] = ()
    volumes: tuple[Volume, ...] = ()
    tolerations: tuple[Json, ...] = ()
    scheduling_gates: tuple[Named, ...] = ()
    priority: int = 0
    termination_grace_period_seconds: int = 30
    active_deadline_seconds: int | None = None


class Detail(ApiStruct, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class ContainerState(ApiStruct, frozen=True):
    waiting: Detail | None = None
    terminated: Detail | None = None


class ContainerStatus(ApiStruct, frozen=True):
    name: str
    state: ContainerState = ContainerState()


class PodStatus(ApiStruct, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    pod_ip: str = field(default="", name="podIP")
    conditions: tuple[Condition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Object, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def path(self) -> str:
        return f"{pods_in(self.metadata.namespace)}/{self.name}"

    @property
    def allocation(self) -> str:
        return self.metadata.labels.get(label_keys.ALLOCATION, "")

    @property
    def workload(self) -> str:
        return self.metadata.annotations.get(label_keys.WORKLOAD, "")

    @property
    def virtual_machine(self) -> Owner | None:
        """KubeVirt's instance, if this is the virt-launcher pod that runs it."""
        return self.owner(VIRTUAL_MACHINE_INSTANCE)

    @property
    def controller(self) -> str:
        """The same for the pod that replaces it. Each run of a virtual machine has a new uid."""
        if machine := self.virtual_machine:
            return f"{self.metadata.namespace}/{machine.name}"
        return next((owner.uid for owner in self.metadata.owner_references), self.uid)

    @property
    def disrupted(self) -> bool:
        """Whether it is being ended from outside."""
        evicted = any(
            c.type == "DisruptionTarget" and c.status == "True" for c in self.status.conditions
        )
        return (self.terminating and not self.finished) or (
            evicted and self.status.phase == "Failed"
        )

    @property
    def gated(self) -> bool:
        return any(gate.name == label_keys.GATE for gate in self.spec.scheduling_gates)

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def unschedulable(self) -> str:
        """Why kube-scheduler has not bound it, if it has tried."""
        tried = (
            c for c in self.status.conditions if c.reason in ("Unschedulable", "SchedulerError")
        )
        return "" if self.spec.node_name else next((c.message for c in tried), "")

    @property
    def devices(self) -> set[str]:
        return set(self.metadata.annotations.get(label_keys.DEVICES, "").split(",")) - {""}

    @property
    def taken(self) -> dict[str, int]:
        """The GPUs that each container asked for before the webhook took the requests out."""
        pairs = re.findall(r"([\w-]+)=(\d+)", self.metadata.annotations.get(label_keys.TAKEN, ""))
        return {name: int(count) for name, count in pairs}

    def requests(self) -> dict[str, int]:
        """What kube-scheduler counts for it, in thousandths."""
        total: dict[str, int] = {}
        inits = self.spec.init_containers
        for container in (*self.spec.containers, *(c for c in inits if c.restart_policy)):
            for name, amount in container.resources.requests.items():
                total[name] = total.get(name, 0) + milli(amount)
        for container in inits:
            for name, amount in container.resources.requests.items():
                total[name] = max(total.get(name, 0), milli(amount))
        total |= {name: milli(amount) for name, amount in self.spec.resources.requests.items()}
        for name, amount in self.spec.overhead.items():
            total[name] = total.get(name, 0) + milli(amount)
        total.pop(label_keys.SLOT, None)  # They never run out.
        return total

    @property
    def gpus(self) -> int:
        """Those that it asks of Kubernetes."""
        return self.count(label_keys.GPU)

    def count(self, resource: str) -> int:
        return self.requests().get(resource, 0) // 1000


class Taint(ApiStruct, frozen=True):
    key: str
    effect: str
    value: str = ""


class NodeSpec(ApiStruct, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeStatus(ApiStruct, frozen=True):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()


class Node(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    @property
    def gpus(self) -> int:
        return self.count(label_keys.GPU)

    def count(self, resource: str) -> int:
        return milli(self.status.allocatable.get(resource, "0")) // 1000

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)

    def capacity_for(self, requests: dict[str, int]) -> int:
        """How many pods with these requests it would hold if it were empty."""
        allocatable = self.status.allocatable
        counts = (
            milli(allocatable.get(name, "0")) // need for name, need in requests.items() if need
        )
        return min(counts, default=1)


class PodTemplate(Object, frozen=True):
    template: Json = {}
