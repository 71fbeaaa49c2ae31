"""Who held what when, and at what prices, written in the journal's own transactions."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import (
    Connection,
    Engine,
    bindparam,
    delete,
    func,
    insert,
    select,
    update,
)

from tidelane.accounting.attribution import charges_of, meters_on, meters_touched, quoted_price
from tidelane.accounting.meter import NodeMeter
from tidelane.accounting.prices import Prices
from tidelane.accounting.timesheet import Interval, IntervalBlock, Timesheet
from tidelane.core.queries import ClusterState
from tidelane.model.changes import Decision
from tidelane.model.events import Measured
from tidelane.model.fleet import Machine
from tidelane.model.records import Declaration
from tidelane.store.schema import meters, price_history, recent_usage, usage_blocks

BLOCK_INTERVALS = 2048


_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.decode
_ADD_METER, _ADD_RECENT = insert(meters), insert(recent_usage)
_SET_METER = update(meters).where(meters.c.node == bindparam("name"))
_DROP_METER = delete(meters).where(meters.c.node == bindparam("name"))


@dataclass
class Snapshot:
    """The ledger at one moment. Any thread may read it, since blocks never change."""

    database: Engine
    now_ns: int
    prices: Prices
    meters: list[NodeMeter]
    recent: list[Interval]
    blocks: int

    def sheet(self, start_ns: int, end_ns: int) -> Timesheet:
        columns = usage_blocks.c
        query = select(columns.block).where(
            columns.number <= self.blocks, columns.end_ns > start_ns, columns.start_ns < end_ns
        )
        with self.database.connect() as connection:
            stored = [_decode(row, type=IntervalBlock) for row in connection.scalars(query)]
        unfinished = [i for meter in self.meters for i in meter.open_intervals(self.now_ns)]
        return Timesheet([*stored, IntervalBlock.of(self.recent + unfinished)])

    def ahead(self, end_ns: int) -> Timesheet:
        holdings = (holding for meter in self.meters for holding in meter.picture.holdings)
        intervals = [
            Interval(h.account, h.workload, h.milli, self.now_ns, end_ns) for h in holdings
        ]
        return Timesheet([IntervalBlock.of(intervals)])


class Ledger:
    """After a transaction in which it wrote has failed, it must `load` again."""

    def __init__(self, database: Engine) -> None:
        self._database = database
        self.load()

    def load(self) -> None:
        with self._database.connect() as connection:
            rows = connection.execute(select(meters))
            self.meters = {node: _decode(meter, type=NodeMeter) for node, meter in rows}
            batches = connection.scalars(select(recent_usage.c.intervals))
            self._recent = [i for batch in batches for i in _decode(batch, type=list[Interval])]
            self._blocks: int = connection.scalar(select(func.max(usage_blocks.c.number))) or 0
            stored = connection.scalar(select(price_history.c.prices))
            self.prices = _decode(stored, type=Prices) if stored else Prices()

    def snapshot(self, now_ns: int) -> Snapshot:
        parts = self.prices, list(self.meters.values()), list(self._recent), self._blocks
        return Snapshot(self._database, now_ns, *parts)

    def project(self, connection: Connection, state: ClusterState, decision: Decision) -> None:
        if any(isinstance(change.record, Declaration) for change in decision.changes):
            self._follow_prices(connection, state, state.now)
        self._turn(connection, state, state.now, meters_touched(state, decision))

    def count_pauses(self, measured: Measured) -> None:
        """In memory only: agents send running totals, so the next one makes up for a loss."""
        counters = {load.allocation: load.paused_ns for load in measured.loads if load.paused_ns}
        if counters and (meter := self.meters.get(measured.node)):
            self.meters[measured.node] = meter.counted(counters)

    def settle(self, state: ClusterState, now_ns: int, everything: bool = False) -> None:
        """Write the refunds that are owed and, with `everything`, whatever the ledger lacks."""
        names = {name for name, meter in self.meters.items() if meter.owes or everything}
        try:
            with self._database.begin() as connection:
                if everything:
                    names |= set(meters_on(state, {*state.nodes, *state.table(Machine)}))
                    self._follow_prices(connection, state, now_ns)
                self._turn(connection, state, now_ns, names)
        except Exception:
            self.load()
            raise

    def add(self, connection: Connection, intervals: list[Interval]) -> None:
        self._recent += intervals
        if len(self._recent) < BLOCK_INTERVALS:
            connection.execute(_ADD_RECENT, {"intervals": _encode(intervals)})
            return
        self._blocks += 1
        block = {
            "number": self._blocks,
            "start_ns": min(interval.start_ns for interval in self._recent),
            "end_ns": max(interval.end_ns for interval in self._recent),
            "block": _encode(IntervalBlock.of(self._recent)),
        }
        connection.execute(insert(usage_blocks), block)
        connection.execute(delete(recent_usage))
        self._recent = []

    def _turn(
        self, connection: Connection, state: ClusterState, now_ns: int, names: Iterable[str]
    ) -> None:
        closed: list[Interval] = []
        added, changed, dropped = (list[dict[str, Any]]() for _ in range(3))
        for name in sorted(names):
            meter = before = self.meters.get(name, NodeMeter())
            # Whether a machine has a price of its own is told once, since its pool's may change.
            if (machine := state.table(Machine).get(name)) and not meter.rented:
                meter = replace(meter, quoted=quoted_price(state, machine), rented=True)
            picture = charges_of(state, name, meter.quoted)
            known, kept = name in self.meters, bool(picture.holdings or machine)
            if (meter, picture, kept) == (before, before.picture, known) and not meter.owes:
                continue
            meter, intervals = meter.turned(now_ns, picture)
            closed += intervals
            if kept:
                pauses = {id_: p for id_, p in meter.pauses.items() if id_ in state.allocations}
                self.meters[name] = meter = replace(meter, pauses=pauses)
                row = {"name" if known else "node": name, "meter": _encode(meter)}
                (changed if known else added).append(row)
            else:
                del self.meters[name]
                dropped.append({"name": name})
        for statement, rows in ((_ADD_METER, added), (_SET_METER, changed), (_DROP_METER, dropped)):
            if rows:
                connection.execute(statement, rows)
        if closed:
            self.add(connection, closed)

    def _follow_prices(self, connection: Connection, state: ClusterState, now_ns: int) -> None:
        specs = (declaration.spec for declaration in state.declarations.values())
        if (prices := self.prices.following(specs, now_ns)) != self.prices:
            self.prices = prices
            connection.execute(delete(price_history))
            connection.execute(insert(price_history), {"prices": _encode(prices)})
