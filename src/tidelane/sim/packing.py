"""Packing alone: pods come in order, never leave or move, and are dropped if they do not fit."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from tidelane.core.engine import Engine
from tidelane.formats.pod_lists import Pod
from tidelane.model.changes import Decision
from tidelane.model.errors import TidelaneError
from tidelane.model.events import Apply, Cancel, NodeJoined, Submission
from tidelane.model.hardware import Hardware
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.model.units import WHOLE_GPU
from tidelane.sim.arrivals import OWNER
from tidelane.sim.event_log import EventLog


class Packing(Struct):
    gpus: int
    allocation: float
    placed: int
    rejected: int
    multi_gpu_placed: float
    """The part of the multi-GPU pods that were placed, of those that came by 90% load."""


def pack(
    nodes: dict[str, Hardware],
    pods: Sequence[Pod],
    log: EventLog | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> Packing:
    engine = Engine()
    engine.step(0, [NodeJoined(name, hardware) for name, hardware in nodes.items()])
    gpus = sum(len(hardware.devices) for hardware in nodes.values())
    asked = booked = placed = 0
    early_multi_gpu = []
    for number, pod in enumerate(pods):
        assert isinstance(pod.spec, WorkloadSpec)
        outcome = _place(engine, pod, f"w{number}")
        milli, fits = pod.spec.gpu.milli if pod.spec.gpu else 0, isinstance(outcome, Decision)
        asked, booked, placed = asked + milli, booked + milli * fits, placed + fits
        if milli > WHOLE_GPU and asked <= 0.9 * gpus * WHOLE_GPU:
            early_multi_gpu.append(fits)
        if log and isinstance(outcome, Decision):
            log.decided([], outcome)
        elif log:
            log.rejected(0, pod.name, str(outcome))
        if number % 100 == 0:
            progress(number / len(pods))
    multi_gpu_placed = sum(early_multi_gpu) / len(early_multi_gpu) if early_multi_gpu else 1.0
    allocation = booked / WHOLE_GPU / gpus if gpus else 0.0
    return Packing(gpus, allocation, placed, len(pods) - placed, multi_gpu_placed)


def _place(engine: Engine, pod: Pod, id_: str) -> Decision | str:
    """The step that started it, or why it was dropped. Nothing may be moved for a later pod."""
    spec = pod.spec.model_copy(update={"name": pod.name, "preemption": "never"})
    submissions = (Submission(spec, id_),)
    decision = engine.step(0, [Apply(OWNER, submissions, admin=True, always_new=True)])
    if isinstance(refusal := decision.answers[0], TidelaneError):
        return str(refusal)
    if engine.state.members(id_):
        return decision
    engine.step(0, [Cancel(id_)])
    return "no node has room for it"
