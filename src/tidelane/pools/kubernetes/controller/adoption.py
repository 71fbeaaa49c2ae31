"""Users' pods as a job: one pod, or a gang of them folded onto as few nodes as will hold it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tidelane.model.amounts import Gpus
from tidelane.model.errors import Problem, Refused
from tidelane.model.identity import Identity, Role
from tidelane.model.specs.workloads import JobSpec
from tidelane.model.units import WHOLE_GPU
from tidelane.policy.permissions import HIGHEST_UNGRANTED_PRIORITY
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.annotations import read_gang, read_settings
from tidelane.pools.kubernetes.client.objects import Node, Pod, mebibytes
from tidelane.pools.kubernetes.controller.node_capacity import HOSTNAME, MODEL_LABELS, resource_name

_SERVING_OWNERS = ("ReplicaSet",)
_MAX_PRIORITY = 10**9


def identity_of(namespace: str, pool: str) -> Identity:
    """Controllers make most pods, so it is the namespace that owns them and not their author."""
    return Identity(f"{namespace}@{pool}", Role.MEMBER)


def settings_of(pod: Pod) -> JobSpec:
    return read_settings(pod.metadata.annotations, sum(pod.taken.values()))


def pods_by_node(pods: Sequence[Pod], nodes: int) -> list[list[Pod]]:
    """The pods of each node. Those without GPUs, such as a launcher, go with the first."""
    workers = _workers(pods)
    each = len(workers) // nodes
    groups = [workers[rank * each : (rank + 1) * each] for rank in range(nodes)]
    placed = {pod.uid for pod in workers}
    groups[0] += [pod for pod in pods if pod.uid not in placed]
    return groups


def job_for(
    pods: Sequence[Pod], pool: str, nodes: Mapping[str, Node], ungranted: Collection[str] = ()
) -> dict[str, Any]:
    """The spec, as it would be written in a file. `nodes` are those that the pool may borrow.

    A tier or priority that is `ungranted`, and that the pods only imply, is lowered.
    """
    workers = _workers(pods)
    first, job = workers[0], settings_of(workers[0])
    gang = read_gang(first.metadata.annotations)
    for other in workers[1:]:
        if (settings_of(other), other.spec.node_selector) != (job, first.spec.node_selector):
            raise Refused(
                f"{first.name} and {other.name} differ in their GPUs, nodeSelector or "
                f"{label_keys.PREFIX} annotations. Make them equal, or put them in two gangs."
            )
    per_node = (gang and gang.per_node) or _max_per_node(workers, job, nodes)
    if len(workers) % per_node or (per_node > 1 and not _is_whole(job)):
        message = f"{len(workers)} such pods cannot go {per_node} to a node. Remove it."
        raise Refused(Problem(message, label_keys.PODS_PER_NODE))
    groups = pods_by_node(pods, len(workers) // per_node)
    needs = _needs(groups)
    selector, models = _selection(first, nodes)
    serves = any(owner.kind in _SERVING_OWNERS for owner in first.metadata.owner_references)
    labels = {k: v for k, v in first.metadata.labels.items() if not k.startswith(label_keys.PREFIX)}
    limit_s = first.spec.active_deadline_seconds
    highest = HIGHEST_UNGRANTED_PRIORITY if "priority" in ungranted else _MAX_PRIORITY
    written = {
        "tier": "online" if serves and "tier" not in ungranted else None,
        "priority": max(min(first.spec.priority, highest), -_MAX_PRIORITY),
        "max_duration": limit_s and f"{limit_s}s",
        **job.written(),
        "name": (gang.name if gang else first.name)[:128],
        "queue": first.metadata.labels[label_keys.QUEUE],
        "image": first.spec.containers[0].image,
        "nodes": len(groups),
        "cpu": needs.pop("cpu", 0) / 1000,
        "memory": f"{mebibytes(needs.pop('memory', 0))}MiB",
        "resources": {resource_name(k): v // 1000 for k, v in needs.items() if "/" in k},
        "selector": {**selector, "pool": pool},
        "grace": f"{first.spec.termination_grace_period_seconds}s",
        "labels": {**labels, label_keys.PODS: ",".join(pod.uid for pod in pods)},
    }
    if job.gpu:
        written["gpu"] = Gpus(job.gpu.milli * per_node, job.gpu.models or models).written()
    if any(settings_of(pod).preemption == "evict" for pod in pods if pod is not first):
        written["preemption"] = "evict"
    return written


def _workers(pods: Sequence[Pod]) -> list[Pod]:
    return [pod for pod in pods if pod.taken] or list(pods)


def _is_whole(job: JobSpec) -> bool:
    return job.gpu is None or job.gpu.milli % WHOLE_GPU == 0


def _max_per_node(workers: Sequence[Pod], job: JobSpec, nodes: Mapping[str, Node]) -> int:
    if len(workers) == 1 or not _is_whole(job) or "podAntiAffinity" in workers[0].spec.affinity:
        return 1
    each = {**workers[0].requests(), label_keys.GPU: job.gpu.milli if job.gpu else 0}
    selector = workers[0].spec.node_selector.items()
    suitable = (node for node in nodes.values() if selector <= node.metadata.labels.items())
    maximum = max((node.capacity_for(each) for node in suitable), default=1)
    return max(n for n in range(1, min(max(maximum, 1), len(workers)) + 1) if len(workers) % n == 0)


def _needs(groups: list[list[Pod]]) -> dict[str, int]:
    """A job asks the same of every node, so this is the most that any one needs."""
    maximum: dict[str, int] = {}
    for group in groups:
        requests = [pod.requests() for pod in group]
        for name in {name for each in requests for name in each}:
            maximum[name] = max(maximum.get(name, 0), sum(each.get(name, 0) for each in requests))
    return maximum


def _selection(pod: Pod, nodes: Mapping[str, Node]) -> tuple[dict[str, str], tuple[str, ...]]:
    """A pod's node selector and required affinity, as a job's selector and GPU models."""
    selector, models = dict(pod.spec.node_selector), tuple[str, ...]()
    required = pod.spec.affinity.get("nodeAffinity", {}).get(
        "requiredDuringSchedulingIgnoredDuringExecution", {}
    )
    terms = required.get("nodeSelectorTerms", ())
    for term in terms:
        for rule in (*term.get("matchExpressions", ()), *term.get("matchFields", ())):
            key, operator, values = rule["key"], rule["operator"], rule.get("values", ())
            alone = len(terms) == 1 and operator == "In" and key != "metadata.name"
            if alone and len(values) == 1:
                selector[key] = values[0]
            elif alone and key in MODEL_LABELS:
                models = tuple(value.upper() for value in values)
            elif not all(_meets(node, key, operator, values) for node in nodes.values()):
                raise Refused(
                    f"spec.affinity: Tidelane cannot select nodes by {key} {operator} "
                    f"{list(values)}. Label the nodes that suit, and use a nodeSelector."
                )
    if host := selector.pop(HOSTNAME, None):
        named = (name for name, node in nodes.items() if node.metadata.labels.get(HOSTNAME) == host)
        selector["node"] = next(named, host)
    return selector, models


def _meets(node: Node, key: str, operator: str, values: Sequence[str]) -> bool:
    value = node.name if key == "metadata.name" else node.metadata.labels.get(key)
    verdicts = {
        "In": value in values,
        "NotIn": value not in values,
        "Exists": value is not None,
        "DoesNotExist": value is None,
    }
    return verdicts.get(operator, False)
