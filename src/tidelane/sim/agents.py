"""Agents that carry out orders in the time that real GPUs take, and report like real ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from tidelane.core.queries import grant_mib
from tidelane.model.records import Allocation
from tidelane.model.reports import Status
from tidelane.model.shape import Sharing
from tidelane.model.specs.simulation import Costs
from tidelane.model.states import STAGE_RESOURCES, Goal, Phase
from tidelane.model.units import SECOND, WHOLE_GPU
from tidelane.sim.clock import Clock
from tidelane.sim.tally import Tally


class Program(Protocol):
    """What a workload's tasks run: training or serving."""

    start_ns: int
    wake_ns: int
    offload: str
    state_mib: int | None
    """What an offload copies from each GPU; None for all that it may use."""

    def launched(self, task: "Task") -> None: ...

    def works(self, task: "Task") -> None: ...

    def rests(self, task: "Task") -> None: ...

    def exited(self, task: "Task") -> None: ...


@dataclass(slots=True, eq=False)
class Task:
    allocation: Allocation
    program: Program
    milli: int
    """Its share of each of its GPUs."""
    state_mib: int
    phase: Phase = Phase.STARTING
    heading: Phase | None = None
    """The phase that it is on its way to."""
    saved_ns: int = 0
    paused_ns: float = 0
    """How long requests to the replicas on its GPUs have kept it stopped."""
    cards: list["Card"] = field(default_factory=list)
    """The GPUs whose time it holds."""

    @property
    def gpus(self) -> float:
        return len(self.allocation.devices) * self.milli / WHOLE_GPU

    @property
    def yields(self) -> bool:
        return self.allocation.shape.sharing is Sharing.YIELDS

    @property
    def working(self) -> bool:
        return self.phase is Phase.RUNNING and self.heading is None


Card = list[Task]
_PHASES = {
    Goal.RUN: Phase.RUNNING,
    Goal.PAUSE: Phase.PAUSED,
    Goal.OFFLOAD: Phase.OFFLOADED,
    Goal.STOP: Phase.EXITED,
    None: Phase.EXITED,
}


class Agents:
    def __init__(self, clock: Clock, costs: Costs, report: Callable[[str, Status], None]) -> None:
        self.tasks: dict[str, Task] = {}
        self.report = report
        """Takes a node's name and its news. Replace it to delay, repeat or drop reports."""
        self.allocated = Tally()
        """GPUs whose time somebody holds. A card that two share counts once."""
        self.sharers: dict[Task, None] = {}
        """Tasks that hold a card together with another."""
        self._clock, self._costs = clock, costs
        self._cards: dict[tuple[str, int], Card] = {}

    def launch(self, allocation: Allocation, program: Program, card_mib: int) -> None:
        milli = allocation.shape.share_of(card_mib)[0] if card_mib else 0
        state_mib = program.state_mib or (grant_mib(allocation.shape, card_mib) if card_mib else 0)
        task = self.tasks[allocation.id] = Task(allocation, program, milli, state_mib)
        program.launched(task)
        self._advance(task)

    def order(self, task: Task, allocation: Allocation) -> None:
        fresh = allocation.order != task.allocation.order
        task.allocation = allocation
        if fresh:
            self._advance(task)

    def tell(self, task: Task) -> None:
        """Report the whole truth about a task, unless it has yet to carry out an order."""
        allocation = task.allocation
        if task.heading is None:
            status = Status(
                allocation.id,
                task.phase,
                allocation.order,
                can_offload=task.program.offload != "none",
                state_mib=task.state_mib * len(allocation.devices),
                saved_ns=task.saved_ns,
            )
            self.report(allocation.node, status)

    def exit(self, task: Task, code: int, *, stopped: bool = False) -> None:
        self.kill(task)
        id_, order = task.allocation.id, task.allocation.order
        status = Status(id_, Phase.EXITED, order, code, stopped, saved_ns=task.saved_ns)
        self.report(task.allocation.node, status)

    def kill(self, task: Task) -> None:
        """End a task without a word."""
        if task.working:
            task.program.rests(task)
        task.phase, task.heading = Phase.EXITED, None
        del self.tasks[task.allocation.id]
        self._let_go(task)
        task.program.exited(task)

    def _advance(self, task: Task) -> None:
        """Head for the goal. Only an order to stop cuts a start or a copy short."""
        goal = _PHASES[STAGE_RESOURCES[task.allocation.stage].goal]
        if task.heading and (goal is not Phase.EXITED or task.heading is goal):
            return
        if goal is task.phase:
            self.tell(task)
            return
        if task.working:
            task.program.rests(task)
        if task.phase in (Phase.STARTING, Phase.OFFLOADED) and goal is not Phase.EXITED:
            goal = Phase.RUNNING
        if goal is Phase.RUNNING:
            self._take(task)
        task.heading = goal
        self._clock.after(self._takes_ns(task, goal), self._arrive, task, goal)

    def _arrive(self, task: Task, phase: Phase) -> None:
        if task.heading is not phase:
            return
        if phase is Phase.EXITED:
            self.exit(task, -15, stopped=True)
            return
        task.phase, task.heading = phase, None
        if phase is Phase.RUNNING:
            task.program.works(task)
        else:
            self._let_go(task)
        self._advance(task)

    def _takes_ns(self, task: Task, goal: Phase) -> int:
        costs, program = self._costs, task.program
        by_driver = program.offload == "driver"
        if goal is Phase.EXITED:
            return costs.stop
        if goal is Phase.OFFLOADED:
            rate = costs.driver_offload_rate if by_driver else costs.offload_rate
            return costs.pause + task.state_mib * SECOND // rate
        if task.phase is Phase.OFFLOADED:
            rate = costs.driver_restore_rate if by_driver else costs.restore_rate
            return program.wake_ns + task.state_mib * SECOND // rate
        return program.start_ns if task.phase is Phase.STARTING else costs.pause

    def _take(self, task: Task) -> None:
        if not task.cards:
            node = task.allocation.node
            task.cards = [self._cards.setdefault((node, i), []) for i in task.allocation.devices]
            self.allocated.shift(self._clock.now, _adds(task))
            for card in task.cards:
                card.append(task)
                if len(card) > 1:
                    self.sharers |= dict.fromkeys(card)

    def _let_go(self, task: Task) -> None:
        for card in task.cards:
            card.remove(task)
            for other in card:
                if all(len(each) == 1 for each in other.cards):
                    del self.sharers[other]
        self.sharers.pop(task, None)
        self.allocated.shift(self._clock.now, -_adds(task))
        task.cards = []


def _adds(task: Task) -> float:
    """The GPUs that a task holds and no other task does."""
    left = (WHOLE_GPU - sum(t.milli for t in card) if card else WHOLE_GPU for card in task.cards)
    return sum(min(task.milli, max(milli, 0)) for milli in left) / WHOLE_GPU
