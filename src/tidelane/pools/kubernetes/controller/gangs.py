"""Which pods start together, and how they are shared out among nodes."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence

from tidelane.model.units import WHOLE_GPU
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.annotations import (
    JOBSET,
    PodGang,
    read_gang,
    replicated_job,
    settings_of,
)
from tidelane.pools.kubernetes.client.objects import Node, Pod
from tidelane.pools.kubernetes.controller.predicates import terms_of

LWS = "leaderworkerset.sigs.k8s.io/"
_TRAINING_JOB, _RAY_CLUSTER = "training.kubeflow.org/job-name", "ray.io/cluster"


def gang_of(pod: Pod) -> PodGang | None:
    """By its annotations, or else by what its controller wrote on it."""
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    gang, group = read_gang(annotations), labels.get(LWS + "group-index")
    group_size = _size(annotations.get(LWS + "size", ""))
    if gang and gang.name == replicated_job(labels):
        return gang._replace(elastic=True, inferred=True)
    if gang and group and gang.size <= group_size:  # All groups come from one template.
        return gang._replace(name=f"{gang.name}-{group}")
    if gang or label_keys.GANG in annotations:
        return gang and gang._replace(elastic=_RAY_CLUSTER in labels)
    if group:
        name, size = f"{labels.get(LWS + 'name')}-{group}", group_size
    else:
        name, size = labels.get(_TRAINING_JOB, ""), _size(annotations.get(label_keys.MIN_NODES, ""))
    return PodGang(name, size, 0, elastic=True, inferred=True) if name and size > 1 else None


def controller_of(pod: Pod) -> object:
    """The same for the pods of one run of a controller, even where a JobSet has several Jobs."""
    labels = pod.metadata.labels
    run = labels.get(JOBSET + "jobset-uid"), labels.get(JOBSET + "restart-attempt")
    return run if replicated_job(labels) else pod.metadata.owner_references


def workers_of(pods: Sequence[Pod]) -> list[Pod]:
    return [pod for pod in pods if pod.taken] or list(pods)


def gpus_of(pod: Pod) -> int:
    """A part of a GPU counts as one."""
    return (gpu.count if (gpu := settings_of(pod).gpu) else 1) if pod.taken else 0


def pods_by_node(pods: Sequence[Pod], nodes: int) -> list[list[Pod]]:
    """As even as can be. The first pod goes to the first node, and so do those without GPUs."""
    workers = workers_of(pods)
    if len(set(map(gpus_of, workers))) == 1:  # Neighbouring ranks talk most, so they stay together.
        edges = [-(-rank * len(workers) // nodes) for rank in range(nodes + 1)]
        groups = [workers[edges[rank] : edges[rank + 1]] for rank in range(nodes)]
    else:
        groups, loads = [[] for _ in range(nodes)], [(0, rank) for rank in range(nodes)]
        for pod in sorted(workers, key=gpus_of, reverse=True):
            load, rank = loads[0]
            groups[rank].append(pod)
            heapq.heapreplace(loads, (load + gpus_of(pod), rank))
        groups.sort(key=lambda group: all(pod is not workers[0] for pod in group))
    placed = {id(pod) for pod in workers}
    groups[0] += [pod for pod in pods if id(pod) not in placed]
    return groups


def needs_of(groups: list[list[Pod]]) -> dict[str, int]:
    """A job asks the same of every node, so this is the most that any one needs, in thousandths."""
    most = Counter[str]()
    for group in groups:
        total = Counter({label_keys.GPU: sum(map(gpus_of, group)) * WHOLE_GPU})
        for pod in group:
            total.update(pod.requests())
        most |= total
    return dict(most)


def count_nodes(pods: Sequence[Pod], per_node: int, nodes: Mapping[str, Node]) -> int:
    """The count that books the fewest GPUs in vain, among those that the pool has nodes for."""
    workers = workers_of(pods)
    first, size, gpu = workers[0], len(workers), settings_of(workers[0]).gpu
    if per_node:
        return -(-size // per_node)
    if size == 1 or (gpu and gpu.milli % WHOLE_GPU) or terms_of(first, "podAntiAffinity"):
        return size
    selector = first.spec.node_selector.items()
    suitable = [node for node in nodes.values() if selector <= node.metadata.labels.items()]
    if "podAntiAffinity" in first.spec.affinity and len(suitable) >= size:  # It is only preferred.
        return size
    options = []
    for count in {-(-size // each) for each in range(1, size + 1)}:
        needs = needs_of(pods_by_node(workers, count))
        if holding := sum(node.capacity_for(needs) > 0 for node in suitable):
            options.append((holding < count, count * needs.get(label_keys.GPU, 0), count))
    return min(options)[-1] if options else size


def _size(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 5 else 0
