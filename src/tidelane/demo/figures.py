"""What the demo measured, from the logs of its trainers and the answers of its replicas."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

import numpy as np

from tidelane.demo.performance import Record
from tidelane.demo.scene import DemoHardware, Scene

_STEP = re.compile(r"^step (\d+) loss \S+ from (\S+) to (\S+)$", re.MULTILINE)


@dataclass(frozen=True)
class Figures:
    emulated: bool
    traffic: str
    seconds: float
    gpus: int
    requests: int
    failed_requests: int
    latency_p50_ms: float | None
    latency_p99_ms: float | None
    handovers: int
    pauses: int
    pause_ms: float | None
    """The mean time from a request's arrival at the node to the job's confirmed stop."""
    offloads: int
    offload_ms: float | None
    """The median time from the order to the job's memory being free."""
    evictions: int
    eviction_ms: float | None
    """The median time from the order to the job's exit, its checkpoint included."""
    training_steps: int
    lost_steps: int
    busy_share: float
    """GPU time spent on requests and on training steps that were kept, over all GPU time."""
    busy_share_reserved: float
    """The same requests on the same GPUs, had they all been reserved for the peak."""
    goodput: float
    """As the simulator counts it: a request takes only its slot's part of a replica."""
    requests_by_service: dict[str, int]


def measure(traffic: str, hardware: DemoHardware, scene: Scene, record: Record) -> Figures:
    played, jobs, logs = record
    gpu_seconds = hardware.gpus * (played.ended - played.began)
    serving_s = sum(
        _covered((work.began, work.ended) for work in played.work if gpu in work.gpus)
        for gpu in {gpu for work in played.work for gpu in work.gpus}
    )
    slot = {spec["name"]: spec["gpu"] / spec["concurrency"] for spec in scene.of_type("service")}
    slots_s = sum(slot[work.service] * (work.ended - work.began) for work in played.work)
    steps = [
        (name, int(step), float(began), float(ended))
        for name, log in logs.items()
        for step, began, ended in _STEP.findall(log)
    ]
    last_ends = {(name, step): ended for name, step, _, ended in steps}
    kept = sum(played.began <= ended <= played.ended for ended in last_ends.values())
    # Steps before the first request were undisturbed, so they tell what a step's work takes.
    solo = [ended - began for _, _, began, ended in steps if ended < played.began]
    training_s = kept * median(solo or [0])
    pauses = sum(job.pauses for job in jobs)
    stopping_ms = sum(job.pauses * (job.pause_latency_ms or 0) for job in jobs)
    offloads = [e.took_seconds for job in jobs for e in job.events if e.event == "offloaded"]
    evictions = [e.took_seconds for job in jobs for e in job.events if e.event == "evicted"]
    p50, p99 = np.percentile(played.latencies_s or [0], [50, 99]) * 1000
    return Figures(
        emulated=not hardware.real,
        traffic=traffic,
        seconds=played.ended - played.began,
        gpus=hardware.gpus,
        requests=len(played.latencies_s) + played.failed,
        failed_requests=played.failed,
        latency_p50_ms=float(p50) or None,
        latency_p99_ms=float(p99) or None,
        handovers=pauses + len(offloads) + len(evictions),
        pauses=pauses,
        pause_ms=stopping_ms / pauses if pauses else None,
        offloads=len(offloads),
        offload_ms=median(offloads) * 1000 if offloads else None,
        evictions=len(evictions),
        eviction_ms=median(evictions) * 1000 if evictions else None,
        training_steps=kept,
        lost_steps=len(steps) - len(last_ends),
        busy_share=(serving_s + training_s) / gpu_seconds,
        busy_share_reserved=serving_s / gpu_seconds,
        goodput=(slots_s + training_s) / gpu_seconds,
        requests_by_service=dict(sorted(Counter(work.service for work in played.work).items())),
    )


def _covered(intervals: Iterable[tuple[float, float]]) -> float:
    total = reached = 0.0
    for began, ended in sorted(intervals):
        total += max(ended - max(began, reached), 0)
        reached = max(reached, ended)
    return total
