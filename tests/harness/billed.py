"""The core under test, with a real journal and ledger behind it and a clock that tests turn."""

from datetime import UTC

from harness.core import Cluster
from tidelane.accounting.budgets import BudgetCalculator, budgets_of, consequences
from tidelane.accounting.statements import CostQuery, statement
from tidelane.core.engine import Engine
from tidelane.model import events
from tidelane.model.calendar import parse_moment
from tidelane.model.reports import Load
from tidelane.model.units import parse_duration
from tidelane.store.journal import Journal
from tidelane.store.ledger import Ledger


def moment(text):
    return parse_moment(text, UTC)


def price(amount, name="gpus", **fields):
    return {"type": "price", "name": name, "price": amount, **fields}


class Billed(Cluster):
    def __init__(self, database, *nodes, at="2026-03-01"):
        self.database, self.began = database, moment(at)
        self._paused_ns = {}
        self._open()
        super().__init__()
        self.now = self.began
        self.send(*nodes)

    def _open(self):
        self.journal, self.ledger = Journal(self.database), Ledger(self.database)
        self.reckoner = BudgetCalculator()
        self.journal.projections.append(
            lambda connection, _, decision: self.ledger.project(connection, self.state, decision)
        )
        return self.journal.load()

    def step(self, *sent):
        decision = super().step(*sent)
        if decision.changes:
            self.journal.commit(self.now, decision)
        for event in sent:
            if isinstance(event, events.Measured):
                self.ledger.count_pauses(event)
        return decision

    def restart(self):
        """Everything in memory is lost."""
        self.engine = Engine(self._open())
        self.ledger.settle(self.state, self.now, everything=True)
        self.send()

    def skip(self, duration):
        """Let time pass in one step."""
        self.now += parse_duration(duration)
        self.send()

    def reflex_paused(self, name, duration):
        """Its agent reports that requests have kept it stopped for that much longer."""
        for allocation in self.allocations(name):
            total = self._paused_ns.get(allocation.id, 0) + parse_duration(duration)
            self._paused_ns[allocation.id] = total
            self.send(events.Measured(allocation.node, (Load(allocation.id, paused_ns=total),)))

    def statement(self, *by, start=None, end=None, **options):
        books = self.ledger.snapshot(self.now)
        span = start or self.began, end or self.now + 1
        return statement(books.sheet(*span), books.prices, CostQuery(*span, by, **options))

    def costs(self, by="workload", **options):
        lines = self.statement(by, **options).lines
        return {line.group[by].removeprefix("ada/") or line.kind: line.cost for line in lines}

    def reckon(self):
        standings = self.reckoner.statuses(budgets_of(self.state), self.ledger.snapshot(self.now))
        self.send(*consequences(standings, self.state))
        return standings
