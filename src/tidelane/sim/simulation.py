"""One run: the clock moves to whatever is due next, and the core takes a step."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from tidelane.core.engine import Engine
from tidelane.model.changes import Decision, EventReason
from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.events import Apply, Event, NodeJoined, Observed, Submission, WarningDelivered
from tidelane.model.records import Allocation
from tidelane.model.reports import Status
from tidelane.model.specs.simulation import JobSimulation
from tidelane.model.states import STAGE_RESOURCES, Goal, Phase
from tidelane.model.units import DAY, NEVER, SECOND
from tidelane.sim.agents import Agents, Program
from tidelane.sim.arrivals import OWNER, Arrival
from tidelane.sim.clock import Clock
from tidelane.sim.forecasts import Forecasts
from tidelane.sim.free_gpus import FreeGpus
from tidelane.sim.gateway import Gateway
from tidelane.sim.idling import IdleReports
from tidelane.sim.machines import Machines
from tidelane.sim.scenario import Scenario
from tidelane.sim.serving import Serving, demand_curve
from tidelane.sim.sharing import SharedCards
from tidelane.sim.training import Jobs, Training

Listener = Callable[[list[Event], Decision], None]
QUIET_NS = DAY
"""With no end given and nothing due outside the core, how long its own timers are waited for."""


class Simulation:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.engine, self.clock = Engine(), Clock()
        self.agents = Agents(self.clock, scenario.settings.costs, self.observe)
        self.machines = Machines(self.clock, self.agents, self.post)
        self.free_gpus = FreeGpus(self.machines, self.agents)
        self.cards = SharedCards(self.clock, self.agents)
        idle_reports = IdleReports(self.clock, self.post, self.cards.count_pauses)
        self.jobs = Jobs(self.clock, self.agents, idle_reports)
        self.gateway = Gateway(self.clock, self.post)
        self.forecasts = Forecasts(scenario.settings, self.post)
        self.listeners: list[Listener] = []
        """Called after each step, with the events that led to it."""
        self.on_rejection: list[Callable[[str, str], None]] = []
        """Called with the name of a workload that can never run, and the reason."""
        self.on_budget: list[Callable[[str, str, str], None]] = []
        """Called with a budget's name, its new state and how far it is spent."""
        self.background = Clock()
        """For what recurs for ever, and so is no reason for a run to go on."""
        self.lingers: list[Callable[[], bool]] = []
        """Each says whether something in the background may yet let a pending job start."""
        self.extras: list[Callable[[float, float], dict[str, Any]]] = []
        """Each gives more figures for the time between two seconds."""
        self.counts: Counter[str] = Counter()
        """What happened to jobs after the warm-up."""
        self.arrived = 0
        self._programs: dict[str, Program] = {}
        self._arrivals: dict[str, Arrival] = {}
        self._launched: set[str] = set()
        self._inbox: list[Event] = []
        self._news_ns = 0

        declarations = tuple(Submission(spec, "") for spec in scenario.declarations)
        self.post(Apply(OWNER, declarations, admin=True))
        for name, hardware in scenario.nodes.items():
            self.machines.join(NodeJoined(name, hardware))
        self.machines.plan_faults(scenario)
        if scenario.arrivals:
            self.clock.at(scenario.arrivals[0].at_ns, self._arrive)

    def post(self, event: Event) -> None:
        """Tell the core, in a step at this same instant."""
        self._inbox.append(event)

    def observe(self, node: str, status: Status) -> None:
        self._inbox.append(Observed(node, (status,)))

    def run(self, until_ns: int = NEVER) -> bool:
        """Go on to a time. Returns false once the end has come."""
        end_ns, clock, gateway = self.scenario.settings.until, self.clock, self.gateway
        core_ns, background = self.engine.next_step_ns, self.background
        background_ns = background.next_ns
        reserved = self.engine.state.advance_reservations.on_node
        while True:
            if self._inbox:
                at_ns = clock.now
            elif end_ns is None and self._is_over(core_ns):
                return False
            else:
                at_ns = max(min(clock.next_ns, core_ns, gateway.next_ns, background_ns), clock.now)
                if reserved:  # A job may have to leave at a checkpoint, so each is told at once.
                    at_ns = min(at_ns, max(self.jobs.checkpoints.next_ns, clock.now))
                if self.engine.state.pools.machines:  # A job leaves a rented node at a checkpoint.
                    at_ns = max(min(at_ns, self.jobs.checkpoints.next_ns), clock.now)
            if at_ns > (stop_ns := min(until_ns, end_ns or NEVER)) or at_ns == NEVER:
                clock.advance(stop_ns)
                return stop_ns != end_ns
            self.jobs.checkpoints.advance(at_ns)
            clock.advance(at_ns)
            if at_ns >= background_ns:
                background.advance(at_ns)
                background_ns = background.next_ns
            with_new_demand = gateway.run() if at_ns >= gateway.next_ns else ()
            if at_ns >= self.forecasts.due_ns:
                self.forecasts.renew(at_ns, self.engine)
            if self._inbox or core_ns <= at_ns:
                self._step()
                core_ns, background_ns = self.engine.next_step_ns, background.next_ns
            if with_new_demand or self.agents.changed:
                self.cards.divide(with_new_demand)

    @property
    def end_ns(self) -> int:
        """The time given, or else that of the last news or the last point of traffic."""
        return self.scenario.settings.until or max(self._news_ns, self._traffic_ends_ns())

    def _traffic_ends_ns(self) -> int:
        return max((int(s.times_s[-1] * SECOND) for s in self.gateway.services), default=0)

    def _is_over(self, core_ns: int) -> bool:
        if self.arrived < len(self.scenario.arrivals) or self.engine.state.dependencies.backlog:
            return False
        if self.clock.now < self._traffic_ends_ns():
            return False
        state, tasks = self.engine.state, self.agents.tasks.values()
        if any(t.heading or (t.working and _trains(t.program)) for t in tasks):
            return False
        if all(w.is_service or w.finished_ns is not None for w in state.workloads.values()):
            return True
        if self.clock.next_ns != NEVER or any(lingers() for lingers in self.lingers):
            return False
        if any(w.begin_ns > self.clock.now for w in state.workloads.values() if not w.outcome):
            return False
        if any(each.end_ns != NEVER for each in state.advance_reservations.live.values()):
            return False
        return core_ns > self.end_ns + QUIET_NS

    def _arrive(self) -> None:
        arrivals = self.scenario.arrivals
        arrival, id_ = arrivals[self.arrived], f"w{self.arrived}"
        self._arrivals[id_] = arrival
        spec = arrival.spec.model_copy(update={"name": arrival.name})
        start_on = arrival.facts.start_on if isinstance(arrival.facts, JobSimulation) else None
        submission = Submission(spec, id_, start_on or "")
        self.post(Apply(arrival.owner, (submission,), admin=True, always_new=True))
        self.arrived += 1
        if self.arrived < len(arrivals):
            self.clock.at(arrivals[self.arrived].at_ns, self._arrive)

    def _step(self) -> None:
        events, self._inbox = self._inbox, []
        decision = self.engine.step(self.clock.now, events)
        for event, answer in zip(events, decision.answers, strict=True):
            if answer and isinstance(event, Apply) and isinstance(answer, TidelaneError):
                self._refused(event, answer)
        for news in decision.timeline:
            self._news_ns = news.time_ns
            if news.time_ns >= self.scenario.settings.warm_up:
                self.counts[news.event] += "/" not in news.name
            if news.event is EventReason.SUBMITTED:
                self._admit(news.workload)
            elif news.event is EventReason.WARNED:
                self.post(WarningDelivered(news.workload))
        touched = {c.record.id: c.after for c in decision.changes if type(c.record) is Allocation}
        for id_, allocation in touched.items():
            self._obey(id_, allocation)
        if decision.changes:
            self.free_gpus.count(self.engine.state)
        for listener in self.listeners:
            listener(events, decision)

    def _refused(self, event: Apply, error: TidelaneError) -> None:
        if event.submissions[0].id not in self._arrivals:
            raise Refused(str(error))
        self._news_ns = self.clock.now
        self.counts["rejected"] += 1
        for rejected in self.on_rejection:
            rejected(event.submissions[0].spec.name, str(error))

    def _admit(self, id_: str) -> None:
        workload, settings = self.engine.state.workloads[id_], self.scenario.settings
        facts = self._arrivals[workload.array or id_].facts
        if isinstance(facts, JobSimulation):
            self._programs[id_] = Training(self.jobs, workload, facts)
        else:
            traffic = self.scenario.traffic.get(workload.name)
            curve = demand_curve(workload.service, traffic, settings.until)
            serving = Serving(self.clock, workload, facts, settings.costs, curve)
            self._programs[id_] = serving
            self.gateway.add(serving)
            self.forecasts.add(serving)

    def _obey(self, id_: str, allocation: object) -> None:
        task = self.agents.tasks.get(id_)
        if not isinstance(allocation, Allocation):
            self._launched.discard(id_)
            if task:
                self.agents.kill(task)
        elif task:
            self.agents.order(task, allocation)
        elif (
            goal := STAGE_RESOURCES[allocation.stage].goal
        ) and allocation.node in self.machines.up:
            if goal is Goal.STOP:
                self.observe(allocation.node, Status(id_, Phase.EXITED, stopped=True))
            elif id_ not in self._launched:
                self._launched.add(id_)
                devices = self.engine.state.nodes[allocation.node].hardware.devices
                card_mib = devices[allocation.devices[0]].memory_mib if allocation.devices else 0
                self.agents.launch(allocation, self._programs[allocation.workload], card_mib)


def _trains(program: Program) -> bool:
    return isinstance(program, Training) and program.advancing
