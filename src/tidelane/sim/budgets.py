"""Budgets in a simulation: the server's own calculation, made when a threshold may be reached."""

from dataclasses import asdict
from typing import Any

from tidelane.accounting.attribution import meters_touched
from tidelane.accounting.budgets import BudgetCalculator, BudgetStatus, budgets_of, consequences
from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.model.records import Declaration
from tidelane.model.specs.money import BudgetSpec
from tidelane.model.units import HOUR, MINUTE, NEVER, SECOND
from tidelane.sim.ledger import SimulatedLedger
from tidelane.sim.simulation import Simulation

AFTER_CHANGE_NS = MINUTE
"""How soon the pace of spending is taken anew when work has started or ended."""
MAX_INTERVAL_NS = HOUR


def join_budgets(simulation: Simulation) -> None:
    if any(isinstance(spec, BudgetSpec) for spec in simulation.scenario.declarations):
        SimulatedBudgets(simulation)


class SimulatedBudgets:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._epoch_ns = simulation, simulation.scenario.settings.epoch_ns
        self._ledger, self._calculator = SimulatedLedger(simulation), BudgetCalculator()
        self._statuses: list[BudgetStatus] = []
        self._warned_ns: dict[tuple[str, int, int], int] = {}
        """When each warning was given, by budget, start of the period and percentage."""
        self._due_ns = NEVER
        simulation.listeners.append(self._decided)
        simulation.lingers.append(self._awaits_reset)
        simulation.extras.append(self._figures)

    def _decided(self, _: list[Event], decision: Decision) -> None:
        now_ns = self._simulation.clock.now
        if any(isinstance(change.record, Declaration) for change in decision.changes):
            self._enforce_by(now_ns)
        if meters := meters_touched(self._simulation.engine.state, decision):
            self._ledger.update(meters)
            self._enforce_by(now_ns + AFTER_CHANGE_NS)

    def _enforce_by(self, at_ns: int) -> None:
        if at_ns < self._due_ns:
            self._due_ns = at_ns
            self._simulation.background.at(at_ns, self._enforce, at_ns)

    def _enforce(self, due_ns: int) -> None:
        if due_ns != self._due_ns:
            return
        simulation, self._due_ns = self._simulation, NEVER
        self._statuses = self._calculate()
        for event in consequences(self._statuses, simulation.engine.state):
            simulation.post(event)
        self._enforce_by(due_ns + MAX_INTERVAL_NS)
        for status in self._statuses:
            self._warn(status)
            turn_ns = min(status.next_threshold_ns, status.end_ns) - self._epoch_ns
            self._enforce_by(max(turn_ns, due_ns + SECOND))

    def _calculate(self) -> list[BudgetStatus]:
        simulation = self._simulation
        self._ledger.update(simulation.cards.nodes_with_pauses)
        return self._calculator.statuses(budgets_of(simulation.engine.state), self._ledger)

    def _warn(self, status: BudgetStatus) -> None:
        name, percent = status.budget.spec.name, status.percent_passed
        if percent and (key := (name, status.start_ns, percent)) not in self._warned_ns:
            self._warned_ns[key] = self._simulation.clock.now
            view = status.view
            reason = f"it is at {percent}%: {view.spent:g} of {view.limit:g} {view.unit}"
            for listener in self._simulation.on_budget:
                listener(name, view.state, reason)

    def _awaits_reset(self) -> bool:
        """A whole period in which nothing has happened shows that no reset will help."""
        last_news_ns = self._epoch_ns + self._simulation.end_ns
        return any(
            status.exhausted and status.start_ns <= last_news_ns
            for status in self._statuses
            if status.budget.spec.action != "warn"
        )

    def _figures(self, from_s: float, _: float) -> dict[str, Any]:
        return {
            "budgets": [asdict(status.view) for status in self._calculate()],
            "budget_warnings": sum(ns >= from_s * SECOND for ns in self._warned_ns.values()),
        }
