"""How far each budget is spent, and what follows from that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tidelane.accounting.attribution import cpu_and_memory
from tidelane.accounting.prices import Prices
from tidelane.accounting.statements import UNIT_HOUR, Amounts, CostQuery, tally
from tidelane.accounting.timesheet import Timesheet
from tidelane.core.queries import ClusterState
from tidelane.model.calendar import format_moment, period_around, zone_of
from tidelane.model.events import Cancel, Event, SetAdmissionHolds
from tidelane.model.records import AdmissionHold, Allocation
from tidelane.model.specs.money import MICRO, BudgetSpec
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.states import STAGE_RESOURCES
from tidelane.model.team_views import BudgetView
from tidelane.model.units import HOUR, NEVER, SECOND

Spending = dict[tuple[str, ...], Amounts]
"""By queue and user."""


class Books(Protocol):
    """The ledger as it stood at one moment."""

    now_ns: int
    prices: Prices

    def sheet(self, start_ns: int, end_ns: int) -> Timesheet: ...

    def ahead(self, end_ns: int) -> Timesheet:
        """What is held now, as if it stayed so until then."""


@dataclass(frozen=True)
class Budget:
    spec: BudgetSpec
    queues: frozenset[str] | None
    """Its queue and those below it; None for all."""

    @property
    def limit(self) -> int:
        """In the exact unit of a cost. GPU-hours count as costing 1 each."""
        return (self.spec.amount or self.spec.gpu_hours or 0) * UNIT_HOUR

    def covers(self, queue: str, user: str) -> bool:
        return (self.queues is None or queue in self.queues) and self.spec.user in (None, user)

    def share_of(self, spending: Spending) -> int:
        own = [amounts for group, amounts in spending.items() if self.covers(*group)]
        in_money = self.spec.amount is not None
        return sum(amounts.cost if in_money else amounts.time["gpu"] * MICRO for amounts in own)


class Pace(NamedTuple):
    amount: int
    per_ns: int


@dataclass(frozen=True)
class BudgetStatus:
    budget: Budget
    start_ns: int
    end_ns: int
    spent: int
    now_ns: int
    pace: Pace
    prices: Prices

    @property
    def runs_out_ns(self) -> int:
        return self._reaches_ns(100)

    @property
    def next_threshold_ns(self) -> int:
        ahead = (percent for percent in self._thresholds if percent > self.percent_passed)
        return min(map(self._reaches_ns, ahead), default=NEVER)

    @property
    def _thresholds(self) -> tuple[int, ...]:
        return (*self.budget.spec.warn_at, 100)

    def _reaches_ns(self, percent: int) -> int:
        """When this much of it is spent, if the pace holds."""
        if not self.pace.amount:
            return NEVER
        over = self.spent * 100 - self.budget.limit * percent
        return self.now_ns - over * self.pace.per_ns // (self.pace.amount * 100)

    @property
    def exhausted(self) -> bool:
        return self.spent >= self.budget.limit

    @property
    def percent_passed(self) -> int:
        """The highest of its thresholds that it has reached, or 0."""
        passed = (p for p in self._thresholds if self.spent * 100 >= self.budget.limit * p)
        return max(passed, default=0)

    @property
    def view(self) -> BudgetView:
        spec, zone = self.budget.spec, zone_of(self.budget.spec.timezone)
        runs_out = not self.exhausted and self.runs_out_ns < self.end_ns
        return BudgetView(
            name=spec.name,
            queue=spec.queue,
            user=spec.user,
            unit="GPU-hours" if spec.amount is None else self.prices.currency,
            limit=self.budget.limit // UNIT_HOUR / MICRO,
            spent=self.spent // UNIT_HOUR / MICRO,
            state="exhausted" if self.exhausted else "warning" if self.percent_passed else "ok",
            action=spec.action,
            period_start=format_moment(self.start_ns, zone),
            period_end=format_moment(self.end_ns, zone),
            exhausted_by=format_moment(self.runs_out_ns, zone) if runs_out else None,
            period=spec.period,
            timezone=str(zone),
        )


def budgets_of(state: ClusterState) -> list[Budget]:
    return [
        Budget(spec, with_queues_below(state, spec.queue) if spec.queue else None)
        for spec in state.declared(BudgetSpec)
    ]


def with_queues_below(state: ClusterState, queue: str) -> frozenset[str]:
    queues, below = state.declared(QueueSpec), [queue]
    for name in below:
        below += [q.name for q in queues if q.parent == name and q.name not in below]
    return frozenset(below)


class BudgetCalculator:
    """Remembers the sums of all but the last hours, so that asking often costs little."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, int], Spending] = {}
        self._prices = Prices()

    def statuses(self, budgets: Sequence[Budget], books: Books) -> list[BudgetStatus]:
        now_ns = books.now_ns
        # Refunds for pauses reach back a little, so only what is older than that stands still.
        still_ns = (now_ns - HOUR // 2) // HOUR * HOUR
        kept = self._sums.items() if self._prices == books.prices else ()
        self._sums = {span: sums for span, sums in kept if span[1] == still_ns}
        self._prices = books.prices

        def spending(start_ns: int, end_ns: int) -> Spending:
            if (start_ns, end_ns) not in self._sums:
                self._sums[start_ns, end_ns] = _spending(books, books.sheet, start_ns, end_ns)
            return self._sums[start_ns, end_ns]

        next_second = _spending(books, lambda _, end: books.ahead(end), now_ns, now_ns + SECOND)
        statuses = []
        for budget in budgets:
            zone = zone_of(budget.spec.timezone)
            start_ns, end_ns = period_around(now_ns, budget.spec.period, zone)
            split_ns = max(start_ns, still_ns)
            spent = sum(
                budget.share_of(spending(*s)) for s in [(start_ns, split_ns), (split_ns, now_ns)]
            )
            # The pace is that of what runs now or, if nothing does, that of the period so far.
            running = budget.share_of(next_second)
            pace = Pace(running, SECOND) if running else Pace(spent, now_ns - start_ns)
            status = BudgetStatus(budget, start_ns, end_ns, spent, now_ns, pace, books.prices)
            statuses.append(status)
        return statuses


def consequences(statuses: Sequence[BudgetStatus], state: ClusterState) -> list[Event]:
    """What the core must be told so that every spent budget has its effect, and no other."""
    spent = [status for status in statuses if status.exhausted]
    holds = tuple(hold for status in spent for hold in _holds(status))
    changed = set(holds) != set(state.table(AdmissionHold).values())
    events: list[Event] = [SetAdmissionHolds(holds)] if changed else []
    for status in (each for each in spent if each.budget.spec.action == "stop"):
        using = {
            a.workload
            for a in state.allocations.values()
            if STAGE_RESOURCES[a.stage].goal and _spends(a, status, state)
        }
        events += (
            Cancel(workload.id, _reason(status))
            for workload in map(state.workloads.__getitem__, sorted(using))
            if not workload.outcome and status.budget.covers(workload.spec.queue, workload.owner)
        )
    return events


def _spends(allocation: Allocation, status: BudgetStatus, state: ClusterState) -> bool:
    """Work without GPUs spends only money, and only where what it books has a price."""
    if allocation.devices or status.budget.spec.amount is None:
        return bool(allocation.devices)
    tier = state.workloads[allocation.workload].spec.tier
    booked = cpu_and_memory(state, allocation.node, allocation.shape)
    return any(status.prices.at(status.now_ns, account, tier) for account, _ in booked)


def _holds(status: BudgetStatus) -> Iterator[AdmissionHold]:
    spec, reason = status.budget.spec, _reason(status)
    for queue in sorted(status.budget.queues or [""]):
        if spec.action != "warn":
            yield AdmissionHold(
                f"{spec.name}/{queue}/renting", reason, "renting", queue, spec.user or ""
            )
        if spec.action in ("hold", "stop"):
            yield AdmissionHold(
                f"{spec.name}/{queue}/starting", reason, "starting", queue, spec.user or ""
            )


def _reason(status: BudgetStatus) -> str:
    return f"budget {status.budget.spec.name} is spent until {status.view.period_end[:10]}"


def _spending(
    books: Books, sheet: Callable[[int, int], Timesheet], start_ns: int, end_ns: int
) -> Spending:
    if start_ns >= end_ns:
        return {}
    inquiry = CostQuery(start_ns, end_ns, ("queue", "user"), only=lambda _: True)
    lines, _ = tally(sheet(start_ns, end_ns), books.prices, inquiry, (start_ns, end_ns))
    return {key.group: amounts for key, amounts in lines.items()}
