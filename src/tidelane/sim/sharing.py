"""The time of cards that several tasks hold. Replicas divide it, and a job gets what they leave."""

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
    def __init__(self, clock: Clock, agents: Agents) -> None:
        self.rounding_saved = Tally()
        """GPUs that replicas under load would leave idle if each were alone, and do not."""
        self._clock, self._agents = clock, agents
        self._cards: dict[Card, _SharedCard] = {}
        self._slowed: dict[Training, float] = {}
        self._crowded: dict[Serving, None] = {}
        self._beside_jobs: dict[Serving, set[int]] = {}
        self._counted_ns = 0

    @property
    def nodes_with_pauses(self) -> set[str]:
        return {task.allocation.node for job in self._slowed for task in job.tasks}

    def count_pauses(self) -> None:
        """Bring each task's `paused_ns` up to now."""
        now_ns = self._clock.now
        for job, busy in self._slowed.items():
            for task in job.tasks:
                task.paused_ns += busy * (now_ns - self._counted_ns)
        self._counted_ns = now_ns

    def divide(self) -> None:
        """To be called when demand has changed, or a task has begun or ceased to work."""
        if self._agents.changed_cards:
            self._follow_tasks()
        if self._cards or self._slowed or self._crowded or self.rounding_saved.level:
            self._pause_jobs(self._among_replicas())

    def _follow_tasks(self) -> None:
        for card in self._agents.changed_cards:
            if len(card.tasks) > 1 and (shared := _shared(card)).replicas:
                self._cards[card] = shared
            else:
                self._cards.pop(card, None)
        self._agents.changed_cards.clear()
        before, self._beside_jobs = self._beside_jobs, {}
        for shared in self._cards.values():
            for service, rank, _ in shared.replicas if shared.jobs else ():
                self._beside_jobs.setdefault(service, set()).add(rank)
        for service in before | self._beside_jobs:
            service.beside_jobs = sorted(self._beside_jobs.get(service, ()))

    def _among_replicas(self) -> list[list[float]]:
        """Returns the load of each replica on each card."""
        before, self._crowded = self._crowded, {}
        for service in before:
            service.limits.clear()
        cards = self._cards.values()
        for _ in range(MAX_SPILLS):
            loads, is_settled = [], True
            for card in cards:
                used, own = 0.0, []
                for service, rank, share in card.replicas:
                    own.append(load := service.load(rank))
                    used += load * share
                loads.append(own)
                if used > _FULL:
                    self._limit(card, own)
                    is_settled = False
            if is_settled:
                break
        for service in before | self._crowded:
            service.follow_limits()
        return loads

    def _limit(self, card: _SharedCard, loads: list[float]) -> None:
        """A GPU gives equal time to the processes that have work."""
        wants = [(load * each.share, each) for load, each in zip(loads, card.replicas, strict=True)]
        wants.sort(key=lambda want: want[0])
        left = 1.0
        for place, (wanted, replica) in enumerate(wants):
            given = min(wanted, left / (len(wants) - place))
            left -= given
            if given < wanted:
                replica.service.limits[replica.rank] = given / replica.share
                self._crowded[replica.service] = None

    def _pause_jobs(self, all_loads: list[list[float]]) -> None:
        """A job stands still while any replica on one of its GPUs has a request."""
        self.count_pauses()
        slowed: dict[Training, float] = {}
        saved = 0.0
        for card, loads in zip(self._cards.values(), all_loads, strict=True):
            busy = _busy(card, loads) if card.jobs else 1.0
            for job in card.jobs:
                slowed[job] = max(slowed.get(job, 0), busy)
            if any(loads):
                needed = [r.share for r in card.replicas if r.service.is_needed(r.rank)]
                saved += sum(needed) - busy * card.held if needed else 0
        for job in self._slowed | slowed:
            job.set_share(1 - slowed.get(job, 0))
        self._slowed = slowed
        self.rounding_saved.set(self._clock.now, saved)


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
