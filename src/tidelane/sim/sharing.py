"""The time of cards that several tasks hold. Replicas divide it, and a job gets what they leave."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from tidelane.model.units import WHOLE_GPU
from tidelane.sim.agents import Agents, Card
from tidelane.sim.clock import Clock
from tidelane.sim.serving import Serving
from tidelane.sim.tally import Tally
from tidelane.sim.training import Training

MAX_SPILLS = 8
"""How often the load that a full card turns away is offered to the service's other replicas."""
_FULL = 1 + 1e-6


class _Replica(NamedTuple):
    service: Serving
    rank: int
    share: float
    """The part of the card's time that it takes at full load."""


class _SharedCard(NamedTuple):
    replicas: list[_Replica]
    jobs: list[Training]
    held: float


class SharedCards:
    """A change is followed only as far as it reaches, so its cost does not grow with the fleet."""

    def __init__(self, clock: Clock, agents: Agents) -> None:
        self.rounding_saved = Tally()
        """GPUs that needed replicas would leave idle if each were alone, and do not."""
        self._clock, self._agents = clock, agents
        self._cards: dict[Card, _SharedCard] = {}
        self._cards_of: dict[Serving, dict[Card, _SharedCard]] = defaultdict(dict)
        self._saved: dict[Card, float] = {}
        self._busy: dict[Training, dict[Card, float]] = {}
        """For each job beside replicas, the part of the time that they keep it off each card."""
        self._counted_ns: dict[Training, int] = {}

    @property
    def nodes_with_pauses(self) -> set[str]:
        return {task.allocation.node for job in self._busy for task in job.tasks}

    def count_pauses(self) -> None:
        """Bring each task's `paused_ns` up to now."""
        for job in self._busy:
            self._count_pauses_of(job)

    def divide(self, with_new_demand: Iterable[Serving] = ()) -> None:
        """To be called when demand has changed, or a task has begun or ceased to work."""
        services, jobs = dict.fromkeys(with_new_demand), dict[Training, None]()
        if self._agents.changed:
            services |= self._follow_tasks(jobs)
        for card, loads in self._among_replicas(services).items():
            shared = self._cards[card]
            busy = _busy(shared, loads) if shared.jobs else 1.0
            for job in shared.jobs:
                self._count_pauses_of(job)
                self._busy.setdefault(job, {})[card], jobs[job] = busy, None
            needed = sum(r.share for r in shared.replicas if r.service.is_needed(r.rank))
            self._save(card, needed and needed - busy * shared.held)
        # A job stands still while any replica on one of its GPUs has a request.
        for job in jobs:
            job.set_share(1 - max(self._busy[job].values(), default=0))
            if not self._busy[job]:
                del self._busy[job], self._counted_ns[job]

    def _count_pauses_of(self, job: Training) -> None:
        now_ns = self._clock.now
        if passed_ns := now_ns - self._counted_ns.get(job, now_ns):
            for task in job.tasks:
                task.paused_ns += max(self._busy[job].values()) * passed_ns
        self._counted_ns[job] = now_ns

    def _save(self, card: Card, gpus: float) -> None:
        if by := gpus - self._saved.get(card, 0):
            self.rounding_saved.shift(self._clock.now, by)
            self._saved[card] = gpus

    def _follow_tasks(self, jobs: dict[Training, None]) -> dict[Serving, None]:
        """Returns the services whose loads may change, and adds the jobs that may be let go."""
        changed, services = self._agents.changed, dict[Serving, None]()
        for task in changed:
            if isinstance(task.program, Serving):
                services[task.program] = None
        for card in dict.fromkeys(chain(*changed.values())):
            if before := self._cards.pop(card, None):
                self._save(card, 0)
                for job in before.jobs:
                    self._count_pauses_of(job)
                    self._busy[job].pop(card, None)
                    jobs[job] = None
                for service, *_ in before.replicas:
                    self._cards_of[service].pop(card, None)
                    services[service] = None
            if len(card.tasks) > 1 and (shared := _shared(card)).replicas:
                self._cards[card] = shared
                for service, *_ in shared.replicas:
                    self._cards_of[service][card], services[service] = shared, None
        changed.clear()
        for service in services:
            replicas = (r for c in self._cards_of[service].values() if c.jobs for r in c.replicas)
            service.beside_jobs = sorted({r.rank for r in replicas if r.service is service})
        return services

    def _among_replicas(self, services: Iterable[Serving]) -> dict[Card, list[float]]:
        """Returns the load of each replica, on the cards of these services and those they crowd."""
        cards, limited = dict[Card, _SharedCard](), dict[Serving, None]()

        def include(reached: list[Serving]) -> None:
            while reached:
                if (service := reached.pop()).limits and service not in limited:
                    service.limits.clear()
                    limited[service] = None
                for card, shared in self._cards_of[service].items():
                    if card not in cards:
                        cards[card] = shared
                        reached += [r.service for r in shared.replicas if r.service.limits]

        include(list(services))
        for _ in range(MAX_SPILLS):
            loads, crowded = {}, list[Serving]()
            for card, shared in cards.items():
                used, own = 0.0, []
                for service, rank, share in shared.replicas:
                    own.append(load := service.load(rank))
                    used += load * share
                loads[card] = own
                if used > _FULL:
                    crowded.extend(_limit(shared, own))
            if not crowded:
                break
            limited |= dict.fromkeys(crowded)
            include(crowded)
        for service in limited:
            service.follow_limits()
        return loads


def _limit(card: _SharedCard, loads: list[float]) -> Iterator[Serving]:
    """A GPU gives equal time to the processes that have work. Yields those that wanted more."""
    wants = [(load * each.share, each) for load, each in zip(loads, card.replicas, strict=True)]
    wants.sort(key=lambda want: want[0])
    left = 1.0
    for place, (wanted, replica) in enumerate(wants):
        given = min(wanted, left / (len(wants) - place))
        left -= given
        if given < wanted:
            replica.service.limits[replica.rank] = given / replica.share
            yield replica.service


def _shared(card: Card) -> _SharedCard:
    replicas = [
        _Replica(task.program, task.allocation.rank, task.milli / WHOLE_GPU)
        for task in card.tasks
        if task.working and isinstance(task.program, Serving)
        if task.program.is_ready(task.allocation.rank)
    ]
    jobs = [t.program for t in card.tasks if isinstance(t.program, Training) and t.yields]
    return _SharedCard(replicas, jobs, min(sum(each.share for each in replicas), 1))


def _busy(card: _SharedCard, loads: list[float]) -> float:
    """Smooth loads add up. Random requests leave only the time in which no replica has one."""
    free, quiet = 1.0, 1.0
    for replica, load in zip(card.replicas, loads, strict=True):
        if replica.service.requests:
            quiet *= replica.service.chance_of_quiet(load)
        else:
            free -= load
    return 1 - max(free, 0) * quiet
