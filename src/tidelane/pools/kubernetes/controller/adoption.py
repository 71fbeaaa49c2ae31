"""Users' pods as a workload: one pod or a gang of them, as a job or as a service."""

import string
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from tidelane.model.amounts import Gpus
from tidelane.model.errors import Problem, Refused
from tidelane.model.hardware import Device
from tidelane.model.hosting import PORT_LABEL, VIRTUAL_MACHINE_LABEL, excluding
from tidelane.model.identity import Identity, Role
from tidelane.model.units import WHOLE_GPU
from tidelane.policy.permissions import HIGHEST_UNGRANTED_PRIORITY
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.annotations import PodGang, settings_of
from tidelane.pools.kubernetes.client.objects import Node, Pod, mebibytes
from tidelane.pools.kubernetes.controller.gangs import (
    LWS,
    count_nodes,
    needs_of,
    pods_by_node,
    workers_of,
)
from tidelane.pools.kubernetes.controller.node_capacity import HOSTNAME, MODEL_LABELS, resource_name
from tidelane.pools.kubernetes.controller.passthrough import request_for

_SERVING_LABELS = (LWS + "name", "ray.io/serve", "serving.kserve.io/inferenceservice")
_MAX_PRIORITY = 10**9


def identity_of(namespace: str, pool: str) -> Identity:
    """Controllers make most pods, so it is the namespace that owns them and not their author."""
    return Identity(f"{namespace}@{pool}", Role.MEMBER)


def serves(pod: Pod) -> bool:
    """Whether it looks like inference. A StatefulSet may as well hold a trainer."""
    owners, labels = {each.kind for each in pod.metadata.owner_references}, pod.metadata.labels
    probed = any(container.readiness_probe for container in pod.spec.containers)
    named = not labels.keys().isdisjoint(_SERVING_LABELS)
    return named or "ReplicaSet" in owners or ("StatefulSet" in owners and probed)


def spec_for(
    pods: Sequence[Pod],
    gang: PodGang | None,
    pool: str,
    nodes: Mapping[str, Node],
    ungranted: Collection[str] = (),
    excluded: Sequence[str] = (),
    passthrough: Mapping[str, Device] = {},
) -> dict[str, Any]:
    """The spec, as it would be written in a file. `nodes` are those that the pool may borrow.

    A tier or priority that is `ungranted`, and that the pods only imply, is lowered.
    """
    workers = workers_of(pods)
    first, job = workers[0], settings_of(workers[0])
    if difference := difference_among(pods):
        raise Refused(f"{difference}. Make them equal, or put them in two gangs.")
    groups = pods_by_node(pods, count_nodes(pods, gang.per_node if gang else 0, nodes))
    is_part = job.gpu is not None and job.gpu.milli % WHOLE_GPU > 0
    if is_part and len(groups) < len(workers):
        message = "pods that ask for part of a GPU cannot share a node. Remove it."
        raise Refused(Problem(message, label_keys.PODS_PER_NODE))
    needs = needs_of(groups)
    passed_through = request_for(needs, passthrough)
    gpu_milli = needs.pop(label_keys.GPU, 0)
    selector, models = _selection(first, nodes)
    labels = {k: v for k, v in first.metadata.labels.items() if not k.startswith(label_keys.PREFIX)}
    labels[label_keys.PODS] = ",".join(pod.uid for pod in pods)
    if machine := first.virtual_machine:
        labels[VIRTUAL_MACHINE_LABEL] = "true"
    if pods[0].metadata.owner_references:
        revision = pods[0].metadata.labels.get("controller-revision-hash", "")
        labels[label_keys.CONTROLLER] = pods[0].controller + revision
    written = {
        **_standing(pods, first, ungranted),
        **job.written(),
        "name": (gang or machine or first).name[:128],
        "queue": first.metadata.labels[label_keys.QUEUE],
        "image": first.spec.containers[0].image,
        "nodes": len(groups),
        "cpu": needs.pop("cpu", 0) / 1000,
        "memory": f"{mebibytes(needs.pop('memory', 0))}MiB",
        "resources": {resource_name(k): v // 1000 for k, v in needs.items() if "/" in k},
        "selector": {**selector, "pool": pool, **excluding(excluded)},
        "grace": f"{first.spec.termination_grace_period_seconds}s",
        "labels": labels,
    }
    if job.gpu:
        milli = job.gpu.milli if is_part else gpu_milli
        written["gpu"] = Gpus(milli, job.gpu.models or models).written()
    elif passed_through:
        written["gpu"] = passed_through.written()
    if any(settings_of(pod).preemption == "evict" for pod in pods):
        written["preemption"] = "evict"
    if job.type == "service":
        return _as_service(written, pods[0], first.metadata.annotations)
    limit_s = first.spec.active_deadline_seconds
    return {"max_duration": limit_s and f"{limit_s}s", **written}


def difference_among(pods: Sequence[Pod]) -> str:
    """What keeps them from being one gang, if anything does."""
    first, *others = workers_of(pods)
    if other := next((pod for pod in others if _terms_of(pod) != _terms_of(first)), None):
        return f"{first.name} and {other.name} differ in their nodeSelector or annotations"
    return ""


def _terms_of(pod: Pod) -> tuple[object, ...]:
    keys = sorted(label_keys.SETTINGS - {label_keys.PREFIX + "preemption"})
    return pod.spec.node_selector, *map(pod.metadata.annotations.get, keys)


def _standing(pods: Sequence[Pod], first: Pod, ungranted: Collection[str]) -> dict[str, Any]:
    """Inference that may not be online goes as high as any member can put a trainer."""
    highest = HIGHEST_UNGRANTED_PRIORITY if "priority" in ungranted else _MAX_PRIORITY
    priority = max(min(first.spec.priority, highest), -_MAX_PRIORITY)
    if not any(map(serves, pods)):
        return {"priority": priority}
    if "tier" in ungranted:
        return {"priority": max(priority, HIGHEST_UNGRANTED_PRIORITY)}
    return {"tier": "online", "priority": priority}


def _as_service(written: dict[str, Any], leader: Pod, settings: dict[str, str]) -> dict[str, Any]:
    """Its controller says how many pods there are, and its kubelet how long a start may take."""
    if leader.spec.host_network:
        raise Refused(Problem("it needs a pod with a network of its own.", label_keys.PORT))
    port = int(settings[label_keys.PORT])
    marks = {PORT_LABEL: str(port), label_keys.MIN_AWAKE: settings.get(label_keys.MIN_AWAKE, "1")}
    return written | {
        "name": f"{written['name'][:120]}-{leader.uid[:5]}",  # A StatefulSet uses a name again.
        "replicas": "1" if written.get("offload", "none") == "none" else "0..1",
        "health": _health_path(leader, port),
        "start_timeout": "7d",
        "share_gpu": False,
        "labels": written["labels"] | marks,
    }


def _health_path(pod: Pod, port: int) -> str | None:
    """That of a readiness probe which is a plain GET on the port."""
    for container in pod.spec.containers:
        get = (container.readiness_probe or {}).get("httpGet", {})
        names = [each.name for each in container.ports if each.container_port == port]
        if get.get("port") in (port, *names) and not get.get("httpHeaders"):
            return "/" + quote(get.get("path", "").removeprefix("/"), safe=string.punctuation)
    return None


def _selection(pod: Pod, nodes: Mapping[str, Node]) -> tuple[dict[str, str], tuple[str, ...]]:
    """What a selector and GPU models can say of its node selector and required affinity."""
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
    if host := selector.pop(HOSTNAME, None):
        named = (name for name, node in nodes.items() if node.metadata.labels.get(HOSTNAME) == host)
        selector["node"] = next(named, host)
    return selector, models
