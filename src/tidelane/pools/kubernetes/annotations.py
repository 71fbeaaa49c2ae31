"""Reading what users write on their pods, and what a workload says of the pods behind it."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tidelane.model.errors import Problem, Refused
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.specs.workloads import JobSpec
from tidelane.pools.kubernetes import label_keys

MAX_GANG = 2048
_GPU = label_keys.PREFIX + "gpu"


class PodGang(NamedTuple):
    name: str
    size: int
    per_node: int
    """0 for as many as fit."""


def read_settings(annotations: dict[str, str], gpus: int) -> JobSpec:
    """The annotations as a job. `gpus` is what the pod's containers asked Kubernetes for."""
    given = (
        (name, annotations[k]) for k, name in label_keys.SPEC_FIELDS.items() if k in annotations
    )
    return _job_of(tuple(given), gpus)


@lru_cache(maxsize=256)
def _job_of(given: tuple[tuple[str, str], ...], gpus: int) -> JobSpec:
    """A controller's pods are alike, and each is read several times."""
    fields: dict[str, Any] = dict(given)
    if re.fullmatch(r"-?\d{1,10}", fields.get("priority", "")):
        fields["priority"] = int(fields["priority"])
    try:
        job = parse_spec({"type": "job", "name": "pod", "gpu": gpus or None, **fields})
    except Refused as refusal:
        keys = {name: key for key, name in label_keys.SPEC_FIELDS.items()}
        problems = (Problem(p.message, keys.get(p.field, p.field)) for p in refusal.problems)
        raise Refused(*problems) from None
    assert isinstance(job, JobSpec)
    if job.gpu and gpus > 1 and job.gpu.count != gpus:
        message = f"it says {fields['gpu']}, and the containers ask for {gpus}. Make them agree."
        raise Refused(Problem(message, _GPU))
    return job


def read_gang(annotations: dict[str, str]) -> PodGang | None:
    if not annotations.keys() & {label_keys.GANG, label_keys.GANG_SIZE, label_keys.PODS_PER_NODE}:
        return None
    if not (annotations.get(label_keys.GANG) and label_keys.GANG_SIZE in annotations):
        raise Refused(
            f"a gang needs both {label_keys.GANG}, its name, and {label_keys.GANG_SIZE}. Add them."
        )
    size, per_node = (
        _count(annotations, key) for key in (label_keys.GANG_SIZE, label_keys.PODS_PER_NODE)
    )
    return PodGang(annotations[label_keys.GANG], size, per_node)


def adopted_uids(owner: str, labels: Mapping[str, str], pool: str) -> list[str]:
    """The pods that a workload stands for; none for an ordinary one, whatever its labels."""
    listed = labels.get(label_keys.PODS) if owner.endswith(f"@{pool}") else None
    return listed.split(",") if listed else []


def _count(annotations: dict[str, str], key: str) -> int:
    if (text := annotations.get(key)) is None:
        return 0
    if not (re.fullmatch(r"[0-9]{1,4}", text) and 1 <= int(text) <= MAX_GANG):
        raise Refused(Problem(f"{text[:40]!r} is not a count. Write 1 to {MAX_GANG}.", key))
    return int(text)
