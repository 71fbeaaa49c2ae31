"""Who held which GPUs when in a run: a server's ledger, kept in memory and in calendar time."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from tidelane.accounting.attribution import charges_of, quoted_price
from tidelane.accounting.meter import NodeMeter
from tidelane.accounting.prices import Prices
from tidelane.accounting.timesheet import Interval, IntervalBlock, Timesheet
from tidelane.model.fleet import Machine
from tidelane.sim.simulation import Simulation

BLOCK_INTERVALS = 256


class _StoredBlock(NamedTuple):
    end_ns: int
    block: IntervalBlock


class SimulatedLedger:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, scenario = simulation, simulation.scenario
        self.now_ns = self._epoch_ns = scenario.settings.epoch_ns
        self.prices = Prices().following(scenario.declarations, self.now_ns)
        self._meters: dict[str, NodeMeter] = {}
        self._recent: list[Interval] = []
        self._blocks: list[_StoredBlock] = []

    def update(self, names: Iterable[str]) -> None:
        """Follow what the meters of these names hold now, and refund the pauses of their jobs."""
        state, tasks = self._simulation.engine.state, self._simulation.agents.tasks
        self.now_ns = self._epoch_ns + self._simulation.clock.now
        self._simulation.cards.count_pauses()
        for name in sorted(names):
            meter = self._meters.pop(name, NodeMeter())
            if (machine := state.table(Machine).get(name)) and not meter.rented:
                meter = replace(meter, quoted=quoted_price(state, machine), rented=True)
            jobs = [refund.job for refund in meter.picture.refunds if refund.job in tasks]
            meter = meter.counted({job: round(tasks[job].paused_ns) for job in jobs})
            meter, closed = meter.turned(self.now_ns, charges_of(state, name, meter.quoted))
            self._recent += closed
            if meter.picture.holdings or machine:
                pauses = {id_: each for id_, each in meter.pauses.items() if id_ in tasks}
                self._meters[name] = replace(meter, pauses=pauses)
        if len(self._recent) >= BLOCK_INTERVALS:
            self._blocks.append(_StoredBlock(self.now_ns, IntervalBlock.of(self._recent)))
            self._recent = []

    def sheet(self, start_ns: int, end_ns: int) -> Timesheet:
        stored = (each.block for each in self._blocks if each.end_ns > start_ns)
        unfinished = [i for m in self._meters.values() for i in m.open_intervals(self.now_ns)]
        return Timesheet([*stored, IntervalBlock.of(self._recent + unfinished)])

    def ahead(self, end_ns: int) -> Timesheet:
        held = (holding for meter in self._meters.values() for holding in meter.picture.holdings)
        intervals = [Interval(h.account, h.workload, h.milli, self.now_ns, end_ns) for h in held]
        return Timesheet([IntervalBlock.of(intervals)])
