"""The figures of a run. Shares are fractions of 1, and leave out the warm-up."""

from typing import Any

import numpy as np
from msgspec import Struct

from tidelane.accounting.loss import Loss, loss_of
from tidelane.model.units import SECOND, WHOLE_GPU
from tidelane.sim.loss import gpu_time_of
from tidelane.sim.outages import Outage, outages_of
from tidelane.sim.serving import Serving
from tidelane.sim.simulation import Simulation
from tidelane.sim.tally import Floats
from tidelane.sim.training import Size, Training

POINTS = 1008
HOUR_S = 3600
LONG_WAIT_S = 5


class Timeline(Struct):
    """Mean GPUs in equal slices of the whole run, warm-up included."""

    time_s: list[float]
    capacity: list[float]
    allocated: list[float]
    demand: list[float]
    ready: list[float]
    serving: list[float]
    training: list[float]
    lost: list[float]


class JobClass(Struct):
    """The jobs of one size."""

    gpus: float
    gang: bool
    submitted: int
    started: int
    finished: int
    training_share: float
    wait_median_s: float
    """Until the first start. A job that never started counts with its wait so far."""
    wait_p95_s: float
    started_wait_median_s: float
    """The same, of only the jobs that started."""
    started_wait_p95_s: float


class RequestWaits(Struct):
    """How long a service's requests waited for a replica, from when its first one was ready."""

    requests: int
    waited: float
    """The part of them that waited at all."""
    over_5s: float
    timed_out: float
    p50_s: float
    p99_s: float
    max_s: float


class Result(Struct):
    mode: str
    seconds: float
    warm_up_s: float
    gpus: float
    """The mean number that were up."""
    goodput: float
    allocation: float
    unserved: float
    serving: float
    training: float
    lost_gpu_hours: float
    gang_share: float
    """The part of the kept training time that went to jobs above one node."""
    wait_median_s: float
    wait_p95_s: float
    events: dict[str, int]
    """How often each happened to jobs."""
    jobs: list[JobClass]
    unserved_by_service: dict[str, float]
    request_waits: dict[str, RequestWaits]
    """By service, for those with `request`."""
    loss: Loss
    outages: list[Outage]
    extras: dict[str, Any]
    timeline: Timeline | None = None

    @property
    def fleet(self) -> str:
        """Its size in words, since nodes may be lost or rented during the run."""
        most = round(max(self.timeline.capacity) if self.timeline else self.gpus)
        mean = f", of which {self.gpus:,.0f} were up on average" * (round(self.gpus) < most)
        return f"{most:,} GPU{'s' * (most != 1)}{mean}"


def result_of(simulation: Simulation, mode: str) -> Result:
    services = simulation.gateway.services
    for job in simulation.jobs.all:
        job.close()
    end_s = simulation.end_ns / SECOND
    from_s = min(simulation.scenario.settings.warm_up / SECOND, end_s)
    window = np.array([from_s, end_s])
    capacity = simulation.machines.gpus.sums(window)[0]
    kept = {size: tally.sums(window)[0] for size, tally in simulation.jobs.kept.items()}
    demands = [
        (s, float(sums[0][0]), float(sums[1][0])) for s in services if (sums := s.sums(window))
    ]
    served = sum((demand - short) * s.gpus_each for s, demand, short in demands)
    trained = sum(kept.values())
    by_size: dict[Size, list[Training]] = {}
    for job in simulation.jobs.all:
        by_size.setdefault(job.size, []).append(job)
    return Result(
        mode,
        end_s,
        from_s,
        _share(capacity, end_s - from_s),
        _share(served + trained, capacity),
        _share(simulation.agents.allocated.sums(window)[0] / WHOLE_GPU, capacity),
        _share(sum(short for *_, short in demands), sum(demand for _, demand, _ in demands)),
        _share(served, capacity),
        _share(trained, capacity),
        _share(simulation.jobs.lost.sums(window)[0], HOUR_S),
        _share(sum(seconds for (gang, _), seconds in kept.items() if gang), trained),
        *_waits_s(simulation.jobs.all, from_s, end_s),
        events={str(event): count for event, count in sorted(simulation.counts.items()) if count},
        jobs=[
            JobClass(
                size[1],
                size[0],
                len(jobs),
                sum(job.started_ns is not None for job in jobs),
                sum(job.finished_ns is not None for job in jobs),
                _share(kept.get(size, 0), trained),
                *_waits_s(jobs, from_s, end_s),
                *_waits_s([job for job in jobs if job.started_ns is not None], from_s, end_s),
            )
            for size, jobs in sorted(by_size.items())
        ],
        unserved_by_service={s.service.name: _share(short, all_) for s, all_, short in demands},
        request_waits={
            s.service.name: _request_waits(s, from_s, end_s) for s in services if s.requests
        },
        loss=loss_of(gpu_time_of(simulation, window, served, trained)),
        outages=outages_of(simulation),
        extras={k: v for extra in simulation.extras for k, v in extra(from_s, end_s).items()},
        timeline=_timeline(simulation, np.linspace(0, end_s or 1, POINTS + 1)),
    )


def gpus_saved(result: Result, baseline: Result) -> float:
    """The GPUs, always busy, that the baseline would have to add to do as much useful work."""
    saved = round(result.goodput * result.gpus - baseline.goodput * baseline.gpus, 1)
    return saved or 0.0  # Never -0.


def _share(part: float, whole: float) -> float:
    return round(float(part / whole), 9) if whole else 0.0


def _waits_s(jobs: list[Training], from_s: float, end_s: float) -> tuple[float, float]:
    waits_s = [
        started_s - job.submitted_ns / SECOND
        for job in jobs
        if (started_s := end_s if job.started_ns is None else job.started_ns / SECOND) >= from_s
    ]
    median_s, p95_s = np.quantile(waits_s or [0], [0.5, 0.95]).round(3).tolist()
    return median_s, p95_s


def _request_waits(service: Serving, from_s: float, end_s: float) -> RequestWaits:
    assert service.requests
    if (ready_s := service.first_ready_ns / SECOND) < end_s:
        from_s = max(from_s, ready_s)
    count, waits_s = service.requests.waits(from_s, end_s)
    longest_first = np.append(np.sort(waits_s)[::-1], 0).round(3)
    p50_s, p99_s, max_s = (
        float(longest_first[min(int(count * above), len(waits_s))]) for above in (0.5, 0.01, 0)
    )
    return RequestWaits(
        round(count * service.requests.weight),
        _share(len(waits_s), count),
        _share(int((waits_s > LONG_WAIT_S).sum()), count),
        _share(int((waits_s >= service.requests.timeout_s - 1e-6).sum()), count),
        p50_s,
        p99_s,
        max_s,
    )


def _timeline(simulation: Simulation, edges_s: Floats) -> Timeline:
    demand, ready, unserved, training = np.zeros((4, POINTS))
    for service in simulation.gateway.services:
        wanted, short = service.sums(edges_s)
        demand += wanted * service.gpus_each
        unserved += short * service.gpus_each
        ready += service.ready.sums(edges_s) * service.gpus_each
    for tally in simulation.jobs.kept.values():
        training += tally.sums(edges_s)
    capacity = simulation.machines.gpus.sums(edges_s)
    allocated = simulation.agents.allocated.sums(edges_s) / WHOLE_GPU
    lost = simulation.jobs.lost.sums(edges_s)
    series = (capacity, allocated, demand, ready, demand - unserved, training, lost)
    means = ((sums / np.diff(edges_s)).round(3).tolist() for sums in series)
    return Timeline(edges_s[:-1].round(3).tolist(), *means)
