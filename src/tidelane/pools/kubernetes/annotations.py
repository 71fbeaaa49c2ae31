"""Reading what users write on their pods, and what a workload says of the pods behind it."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tidelane.model.errors import Problem, Refused
from tidelane.model.servers import SLEEP_FLAGS
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.objects import Pod

MAX_GANG = 2048
NO_GANG = "none"
JOBSET = "jobset.sigs.k8s.io/"
_GPU, _OFFLOAD = label_keys.PREFIX + "gpu", label_keys.PREFIX + "offload"
_FIELDS = label_keys.SPEC_FIELDS | label_keys.SERVICE_FIELDS


class PodGang(NamedTuple):
    name: str
    size: int
    per_node: int
    """0 for as many as fit."""
    elastic: bool = False
    """Pods that come while it runs start by themselves."""
    inferred: bool = False
    """Nobody asked for it, so its pods start by themselves if it cannot be formed."""


def settings_of(pod: Pod) -> WorkloadSpec:
    return read_settings(pod.metadata.annotations, sum(pod.taken.values()))


def read_settings(annotations: dict[str, str], gpus: int) -> WorkloadSpec:
    """The annotations as a spec. `gpus` is what the pod's containers asked Kubernetes for."""
    given = tuple((name, annotations[key]) for key, name in _FIELDS.items() if key in annotations)
    if _count(annotations, label_keys.PORT, 1, 65535):
        _count(annotations, label_keys.MIN_AWAKE, 0, MAX_GANG)
        return _spec_of("service", given, gpus)
    needing = [
        key for key in (label_keys.MIN_AWAKE, *label_keys.SERVICE_FIELDS) if key in annotations
    ]
    needing += [_OFFLOAD] if annotations.get(_OFFLOAD) in SLEEP_FLAGS else []
    if needing:
        message = f'it is for pods that serve. Name their port too, as "{label_keys.PORT}: 8000".'
        raise Refused(Problem(message, needing[0]))
    return _spec_of("job", given, gpus)


@lru_cache(maxsize=256)
def _spec_of(kind: str, given: tuple[tuple[str, str], ...], gpus: int) -> WorkloadSpec:
    """A controller's pods are alike, and each is read several times."""
    fields: dict[str, Any] = dict(given)
    for name in ("priority", "concurrency"):
        if re.fullmatch(r"-?\d{1,10}", fields.get(name, "")):
            fields[name] = int(fields[name])
    try:
        job = parse_spec({"type": kind, "name": "pod", "gpu": gpus or None, **fields})
    except Refused as refusal:
        keys = {name: key for key, name in _FIELDS.items()}
        problems = (Problem(p.message, keys.get(p.field, p.field)) for p in refusal.problems)
        raise Refused(*problems) from None
    assert isinstance(job, WorkloadSpec)
    if job.gpu and gpus > 1 and job.gpu.count != gpus:
        message = f"it says {fields['gpu']}, and the containers ask for {gpus}. Make them agree."
        raise Refused(Problem(message, _GPU))
    return job


def read_gang(annotations: dict[str, str]) -> PodGang | None:
    if not annotations.keys() & {label_keys.GANG, label_keys.GANG_SIZE, label_keys.PODS_PER_NODE}:
        return None
    if annotations.get(label_keys.GANG) == NO_GANG and label_keys.GANG_SIZE not in annotations:
        return None
    if not (annotations.get(label_keys.GANG) and label_keys.GANG_SIZE in annotations):
        raise Refused(
            f"a gang needs both {label_keys.GANG}, its name, and {label_keys.GANG_SIZE}. Add them."
        )
    size, per_node = (
        _count(annotations, key, 1, MAX_GANG)
        for key in (label_keys.GANG_SIZE, label_keys.PODS_PER_NODE)
    )
    return PodGang(annotations[label_keys.GANG], size, per_node)


def replicated_job(labels: Mapping[str, str]) -> str:
    """The name of the gang that the webhook makes of a JobSet's pods, if it is one of those."""
    names = [labels.get(f"{JOBSET}{part}-name", "") for part in ("jobset", "replicatedjob")]
    return "-".join(names) if all(names) else ""


def adopted_uids(owner: str, labels: Mapping[str, str], pool: str) -> list[str]:
    """The pods that a workload stands for; none for an ordinary one, whatever its labels."""
    listed = labels.get(label_keys.PODS) if owner.endswith(f"@{pool}") else None
    return listed.split(",") if listed else []


def _count(annotations: dict[str, str], key: str, least: int, most: int) -> int:
    if (text := annotations.get(key)) is None:
        return 0
    if not (re.fullmatch(r"[0-9]{1,5}", text) and least <= int(text) <= most):
        noun = "port" if key == label_keys.PORT else "count"
        raise Refused(Problem(f"{text[:40]!r} is not a {noun}. Write {least} to {most}.", key))
    return int(text)
