"""Agents that carry out orders in the time that real GPUs take, and report like real ones."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from tidelane.core.queries import grant_mib
from tidelane.model.records import Allocation
from tidelane.model.reports import Status
from tidelane.model.shape import Sharing
from tidelane.model.specs.simulation import Costs
from tidelane.model.states import STAGE_RESOURCES, Goal, Phase
from tidelane.model.units import SECOND, WHOLE_GPU
from tidelane.sim.clock import Clock
from tidelane.sim.host_links import HostLink
from tidelane.sim.tally import Tally


class Program(Protocol):
    """What a workload's tasks run: training or serving."""

    start_ns: int
    wake_ns: int
    offload: str
    state_mib: int | None
    """What an offload copies from each GPU; None for all that it may use."""
    step_ns: int
    """The time between two points at which it can offload."""

    def rest_of_step_ns(self) -> int: ...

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
    ending_step: bool = False
    """It has been told to offload, and works on until it can."""
    saved_ns: int = 0
    copy_ns: int = 0
    """How long its last copy took."""
    paused_ns: float = 0
    """How long requests to the replicas on its GPUs have kept it stopped."""
    cards: list["Card"] = field(default_factory=list)
    """The GPUs whose time it holds."""

    @property
    def gpus(self) -> float:
        return len(self.allocation.devices) * self.milli / WHOLE_GPU

    @property
    def yields(self) -> bool:
        return self.allocation.shape.sharing is Sharing.YIELDS and not self.ending_step

    @property
    def working(self) -> bool:
        return self.phase is Phase.RUNNING and self.heading is None


@dataclass(slots=True, eq=False)
class Card:
    tasks: list[Task] = field(default_factory=list)
    """Those that hold its time."""
    held: int = 0
    starting: int = 0
    copying: int = 0
    """These three are in milli-GPU. Time that a working task holds counts only as held."""

    def recount(self) -> None:
        held = working = 0
        is_starting = False
        for task in self.tasks:
            held += task.milli
            if task.working:
                working += task.milli
            elif task.phase is Phase.STARTING:
                is_starting = True
        self.held = min(held, WHOLE_GPU)
        rest = max(self.held - working, 0)
        self.starting, self.copying = (rest, 0) if is_starting else (0, rest)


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
        self.allocated, self.starting, self.copying = Tally(), Tally(), Tally()
        """The sums over all cards, in milli-GPU."""
        self.held_milli: Counter[str] = Counter()
        """By node."""
        self.changed: dict[Task, list[Card]] = {}
        """Those that have come, gone, begun or ceased to work, and where. The reader clears it."""
        self._clock, self._costs = clock, costs
        self._cards: dict[tuple[str, int], Card] = defaultdict(Card)
        self._links: dict[str, HostLink] = defaultdict(partial(HostLink, clock, costs.host_rate))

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
        if task.heading is None and not task.ending_step:
            status = Status(
                allocation.id,
                task.phase,
                allocation.order,
                can_offload=task.program.offload != "none",
                state_mib=task.state_mib * len(allocation.devices),
                saved_ns=task.saved_ns,
                boundary_ns=task.program.step_ns,
                copy_ns=task.copy_ns,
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
        self._links[task.allocation.node].cancel(task)
        self._let_go(task)
        task.program.exited(task)

    def _advance(self, task: Task, *, at_boundary: bool = False) -> None:
        """Head for the goal. Only an order to stop cuts a start, a step or a copy short."""
        goal = _PHASES[STAGE_RESOURCES[task.allocation.stage].goal]
        if task.heading is goal or (
            goal is not Phase.EXITED and (task.heading or task.ending_step)
        ):
            return
        if goal is task.phase and not task.heading:
            self.tell(task)
            return
        must_wait = goal is Phase.OFFLOADED and task.working and not at_boundary
        if must_wait and (wait_ns := task.program.rest_of_step_ns()):
            task.ending_step = True
            self._recount(task)
            self._clock.after(wait_ns, self._end_step, task)
            return
        if task.working:
            task.program.rests(task)
        if task.phase in (Phase.STARTING, Phase.OFFLOADED) and goal is not Phase.EXITED:
            goal = Phase.RUNNING
        task.heading = goal
        if goal is not Phase.EXITED:
            self._take(task)
        self._recount(task)
        self._set_out(task, goal)

    def _end_step(self, task: Task) -> None:
        task.ending_step = False
        if task.working:
            self._recount(task)
            self._advance(task, at_boundary=True)

    def _set_out(self, task: Task, goal: Phase) -> None:
        costs, program, after = self._costs, task.program, self._clock.after
        by_driver = program.offload == "driver"
        if goal is Phase.EXITED:
            self._links[task.allocation.node].cancel(task)
            after(costs.stop, self._arrive, task, goal)
        elif goal is Phase.OFFLOADED:
            # A task that was paused has yet to end its step.
            first_ns = program.rest_of_step_ns() if task.phase is Phase.PAUSED else 0
            rate = costs.driver_offload_rate if by_driver else costs.offload_rate
            after(costs.pause + first_ns, self._copy, task, goal, rate)
        elif task.phase is Phase.OFFLOADED:
            rate = costs.driver_restore_rate if by_driver else costs.restore_rate
            after(program.wake_ns, self._copy, task, goal, rate)
        else:
            takes_ns = program.start_ns if task.phase is Phase.STARTING else costs.pause
            after(takes_ns, self._arrive, task, goal)

    def _copy(self, task: Task, goal: Phase, rate: int) -> None:
        began_ns = self._clock.now

        def done() -> None:
            task.copy_ns = self._clock.now - began_ns
            self._arrive(task, goal)

        if task.heading is goal:
            alone_ns, gpus = task.state_mib * SECOND // rate, len(task.allocation.devices) or 1
            self._links[task.allocation.node].copy(task, alone_ns, rate * gpus, done)

    def _arrive(self, task: Task, phase: Phase) -> None:
        if task.heading is not phase:
            return
        if phase is Phase.EXITED:
            self.exit(task, -15, stopped=True)
            return
        task.phase, task.heading = phase, None
        if phase is Phase.RUNNING:
            task.program.works(task)
            self._recount(task)
        else:
            self._let_go(task)
        self._advance(task)

    def _take(self, task: Task) -> None:
        if not task.cards:
            task.cards = [self._cards[task.allocation.node, i] for i in task.allocation.devices]
            for card in task.cards:
                card.tasks.append(task)

    def _let_go(self, task: Task) -> None:
        for card in task.cards:
            card.tasks.remove(task)
        self._recount(task)
        task.cards = []

    def _recount(self, task: Task) -> None:
        held = starting = copying = 0
        for card in task.cards:
            was_held, was_starting, was_copying = card.held, card.starting, card.copying
            card.recount()
            held += card.held - was_held
            starting += card.starting - was_starting
            copying += card.copying - was_copying
        if task.cards:
            self.changed[task] = task.cards
        self.held_milli[task.allocation.node] += held
        for tally, by in (self.allocated, held), (self.starting, starting), (self.copying, copying):
            if by:
                tally.shift(self._clock.now, by)
