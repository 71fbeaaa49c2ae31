"""A cluster's pods, as `kubectl get pods -o json` prints them, into a job trace."""

import logging
import re
from datetime import datetime
from typing import Annotated

import msgspec

from tidelane.formats.traced_job import TracedJob
from tidelane.model.amounts import MAX_GPUS_PER_NODE
from tidelane.model.errors import Problem, Refused

log = logging.getLogger(__name__)

EXPORT = "kubectl get pods --all-namespaces -o json"
_GPUS = ("nvidia.com/gpu", "amd.com/gpu", "tidelane.dev/gpu")
_OWNERS_OF_SERVERS = ("ReplicaSet", "StatefulSet", "DaemonSet")

Moment = Annotated[datetime, msgspec.Meta(tz=True)]


class _Object(msgspec.Struct, rename="camel", frozen=True):
    pass


class _Owner(_Object, frozen=True):
    kind: str


class _Metadata(_Object, frozen=True):
    name: str
    creation_timestamp: Moment
    namespace: str = ""
    owner_references: tuple[_Owner, ...] = ()


class _Resources(_Object, frozen=True):
    limits: dict[str, str | float] = {}


class _Container(_Object, frozen=True):
    resources: _Resources = _Resources()


class _Spec(_Object, frozen=True):
    containers: tuple[_Container, ...]


class _Run(_Object, frozen=True):
    started_at: Moment | None = None
    finished_at: Moment | None = None


class _ContainerStatus(_Object, frozen=True):
    state: dict[str, _Run] = {}


class _Status(_Object, frozen=True):
    container_statuses: tuple[_ContainerStatus, ...] = ()


class _Pod(_Object, frozen=True):
    metadata: _Metadata
    spec: _Spec
    status: _Status = _Status()

    def runs(self) -> list[_Run]:
        return [run for each in self.status.container_statuses for run in each.state.values()]


class _List(_Object, frozen=True):
    items: tuple[_Pod, ...]


def read_kubectl_pods(text: str, source: str) -> list[TracedJob] | None:
    """A job for each batch pod that ran on GPUs. None if the text is no list from Kubernetes.

    A pod that is still running ends at the latest time in the list.
    """
    if not re.match(r'\s*\{\s*"(?:apiVersion|items|kind)"', text) or '"items"' not in text:
        return None
    try:
        pods = msgspec.json.decode(text, type=_List).items
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"it is not a list of pods: {error}. Export it with: {EXPORT}"
        raise Refused(Problem(message, place=source)) from None
    moments = [run.finished_at or run.started_at for pod in pods for run in pod.runs()]
    now_s = max((moment.timestamp() for moment in moments if moment), default=0.0)
    jobs = [
        TracedJob(
            pod.metadata.name,
            pod.metadata.creation_timestamp.timestamp(),
            duration_s,
            gpus,
            owner=pod.metadata.namespace,
        )
        for pod in pods
        if not any(owner.kind in _OWNERS_OF_SERVERS for owner in pod.metadata.owner_references)
        and (gpus := _gpus(pod, source))
        and (duration_s := _duration_s(pod, now_s)) > 0
    ]
    if not jobs:
        log.warning("%s: no job to simulate, since no batch pod in it ran on a GPU.", source)
    return jobs


def _gpus(pod: _Pod, source: str) -> int:
    limits = [each.resources.limits for each in pod.spec.containers]
    counts = [
        str(each[name]).removesuffix(".0") for each in limits for name in _GPUS if name in each
    ]
    for count in counts:
        if not re.fullmatch("[0-9]{1,4}", count) or int(count) > MAX_GPUS_PER_NODE:
            message = (
                f'pod {pod.metadata.name} asks for "{count[:40]}" GPUs. '
                f"Write 0 to {MAX_GPUS_PER_NODE:,}."
            )
            raise Refused(Problem(message, place=source))
    return sum(map(int, counts))


def _duration_s(pod: _Pod, now_s: float) -> float:
    spans = [
        (run.started_at.timestamp(), run.finished_at.timestamp() if run.finished_at else now_s)
        for run in pod.runs()
        # A container that could not start is said to have started in 1970.
        if run.started_at and run.started_at.timestamp() > 0
    ]
    return max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0.0
