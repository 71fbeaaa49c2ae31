"""What a Node object and its pods say of the resources that Tidelane could use there."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tidelane.model.hardware import Device, Hardware, known_memory_mib
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.objects import Json, Node, Pod, Taint, milli

HOSTNAME = "kubernetes.io/hostname"
MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "k8s.amazonaws.com/accelerator",
)
_MEMORY_LABELS = ("nvidia.com/gpu.memory", "karpenter.k8s.aws/instance-gpu-memory")
_SHORT_NAMES = {
    "topology.kubernetes.io/region": "region",
    "topology.kubernetes.io/zone": "zone",
    "cloud.google.com/gce-topology-block": "block",
    "topology.k8s.aws/network-node-layer-2": "block",
    "cloud.google.com/gce-topology-subblock": "rack",
    "topology.k8s.aws/network-node-layer-3": "rack",
    "nvidia.com/gpu.clique": "clique",
}


def devices_of(node: Node) -> tuple[Device, ...]:
    """None where the labels do not tell the model and its memory."""
    labels = node.metadata.labels
    model = next((labels[key] for key in MODEL_LABELS if key in labels), "")
    stated = (int(labels[key]) for key in _MEMORY_LABELS if labels.get(key, "").isdecimal())
    memory_mib = next(stated, None) or known_memory_mib(model)
    count = labels.get("nvidia.com/gpu.count", "")  # Time-slicing multiplies what is allocatable.
    cards = int(count) if count.isdecimal() else node.gpus
    return (Device(model or "GPU", memory_mib),) * cards if memory_mib else ()


def hardware_of(node: Node, foreign_pods: Iterable[Pod]) -> Hardware:
    """What is left beside the pods that Tidelane does not place."""
    left = Counter({name: milli(amount) for name, amount in node.status.allocatable.items()})
    for pod in foreign_pods:
        left.subtract(pod.requests())
    labels = {key: value for key, value in node.metadata.labels.items() if key != HOSTNAME}
    labels = {short: labels[key] for key, short in _SHORT_NAMES.items() if key in labels} | labels
    extended = {name for name in node.status.allocatable if "/" in name and not _is_gpu(name)}
    return Hardware(
        devices=devices_of(node),
        # At least 1, since 0 would read as not known.
        cpu_milli=max(left["cpu"], 1),
        memory_mib=max(left["memory"] // (1000 << 20), 1),
        resources=tuple(sorted((resource_name(n), max(left[n] // 1000, 0)) for n in extended)),
        labels=tuple(sorted(labels.items())),
    )


def _is_gpu(resource: str) -> bool:
    ours = (label_keys.GPU, label_keys.SLOT)
    return resource in ours or bool(label_keys.OTHER_GPUS.fullmatch(resource))


def resource_name(extended: str) -> str:
    """`rdma/hca` is `rdma.hca` in a spec, where a name has no slash."""
    return extended.replace("/", ".")


def why_closed(node: Node, tolerations: Sequence[Json]) -> str:
    """Empty if kube-scheduler would bind a pod with these tolerations to it."""
    if node.spec.unschedulable:
        return "cordoned"
    for taint in node.spec.taints:
        if taint.effect != "PreferNoSchedule" and not any(_allows(t, taint) for t in tolerations):
            return f"tainted with {taint.key}"
    return "" if node.ready else "not ready"


def _allows(toleration: Json, taint: Taint) -> bool:
    return (
        toleration.get("key", "") in ("", taint.key)
        and toleration.get("effect", "") in ("", taint.effect)
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.value)
    )
