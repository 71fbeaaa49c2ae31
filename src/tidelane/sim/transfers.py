"""Nodes that fetch data sets into their caches, at the speed and the price of the source."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tidelane.core.queries import transfer_from
from tidelane.model.changes import Decision
from tidelane.model.data import CopiesObserved, Copy, CopyStage, CopyStatus
from tidelane.model.events import Event
from tidelane.model.specs.dataset import SITE_LABEL, DatasetSpec
from tidelane.model.units import GIB
from tidelane.sim.simulation import Simulation
from tidelane.sim.tally import Tally


def join_transfers(simulation: Simulation) -> None:
    declared = simulation.scenario.declarations
    if datasets := [spec for spec in declared if isinstance(spec, DatasetSpec)]:
        Transfers(simulation, datasets)


class Transfers:
    """The core orders and evicts copies, as it does live. Fetches do not slow each other."""

    def __init__(self, simulation: Simulation, datasets: Iterable[DatasetSpec]) -> None:
        self._simulation, self._clock = simulation, simulation.clock
        self._sources = {key: source for each in datasets for key, source in each.by_key.items()}
        self._under_way: dict[str, tuple[Copy, float, float]] = {}
        """Each with its money and GiB in a second, so that one that is cut is billed in part."""
        self._cost, self._moved = Tally(), Tally()
        simulation.listeners.append(self._decided)
        simulation.extras.append(self._figures)

    def _decided(self, _: list[Event], decision: Decision) -> None:
        touched = {c.record.id: c.after for c in decision.changes if type(c.record) is Copy}
        for id_, copy in touched.items():
            if not (isinstance(copy, Copy) and copy.stage is CopyStage.FETCHING):
                self._stop(id_)
            elif id_ not in self._under_way:
                self._start(copy)

    def _start(self, copy: Copy) -> None:
        site = self._simulation.engine.state.node_infos[copy.node].labels.get(SITE_LABEL)
        source = self._sources[copy.key]
        transfer = transfer_from(source, copy.size_mib, site)
        takes_ns = max(transfer.duration_ns, 1)
        far_gib = 0 if site is not None and site == source.site else copy.size_mib / GIB
        rates = transfer.price_micro * 10**3 / takes_ns, far_gib * 10**9 / takes_ns
        self._under_way[copy.id] = copy, *rates
        self._bill(*rates)
        self._clock.after(takes_ns, self._finish, copy)

    def _finish(self, copy: Copy) -> None:
        if copy.id in self._under_way and self._under_way[copy.id][0] is copy:
            self._stop(copy.id)
            if copy.node in self._simulation.machines.up:
                status = CopyStatus(copy.key, CopyStage.READY, copy.attempt, copy.size_mib)
                self._simulation.post(CopiesObserved(copy.node, (status,)))

    def _stop(self, id_: str) -> None:
        if fetch := self._under_way.pop(id_, None):
            self._bill(-fetch[1], -fetch[2])

    def _bill(self, money: float, gib: float) -> None:
        self._cost.shift(self._clock.now, money)
        self._moved.shift(self._clock.now, gib)

    def _figures(self, from_s: float, to_s: float) -> dict[str, Any]:
        span = np.array([from_s, to_s])
        return {
            "transfer": round(float(self._cost.sums(span)[0]), 2),
            "transferred_gib": round(float(self._moved.sums(span)[0]), 1),
        }
