"""Providers in a simulation: a node comes after its pool's lead time, except in a shortage."""

from collections import Counter
from typing import Any

import numpy as np
from msgspec.structs import replace

from tidelane.core.queries import Pool, expected
from tidelane.model.changes import Decision
from tidelane.model.errors import Problem, Refused
from tidelane.model.events import Event, NodeJoined, NodeSilent
from tidelane.model.fleet import (
    Instance,
    InstanceState,
    Inventory,
    InventoryListed,
    Machine,
    MachineStage,
    Offer,
    Requested,
)
from tidelane.model.hardware import Hardware
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.specs.pool_cloud import CloudPoolSpec
from tidelane.model.specs.simulation import PoolSimulation
from tidelane.model.units import NEVER, SECOND
from tidelane.sim.energy import Energy
from tidelane.sim.scenario import AMPLE_HOST
from tidelane.sim.simulation import Simulation
from tidelane.sim.tally import Tally

RETURN_NS = 30 * SECOND
"""From the order to give a node back until it is gone."""


def join_pools(simulation: Simulation) -> None:
    specs = [spec for spec in simulation.scenario.declarations if isinstance(spec, PoolSpec)]
    if elastic := [spec for spec in specs if spec.elastic]:
        Providers(simulation, elastic)
    if any(getattr(spec, "idle_watts", None) for spec in simulation.scenario.declarations):
        Energy(simulation)


class Providers:
    def __init__(self, simulation: Simulation, specs: list[PoolSpec]) -> None:
        self._simulation, self._clock = simulation, simulation.clock
        self._specs = {spec.name: spec for spec in specs}
        self._offers = {spec.name: self._offers_of(spec) for spec in specs}
        self._instances = {
            spec.name: dict.fromkeys(spec.switched, InstanceState.HELD) for spec in specs
        }
        self._taken = Counter[tuple[str, str]]()
        """Instances, by pool and offer."""
        self._rented, self._prepaid, self._starts = Tally(), Tally(), list[int]()
        self._costs = {spec.name: Tally() for spec in specs}
        simulation.listeners.append(self._decided)
        simulation.extras.append(self._figures)
        for name in self._specs:
            self._clock.at(1, self._list_instances, name)
            for offer in self._offers[name]:
                if offer.starts_ns:  # It keeps a run without `until` going for the block.
                    self._clock.at(offer.starts_ns, self._list_instances, name)

    def _offers_of(self, spec: PoolSpec) -> tuple[Offer, ...]:
        nodes = self._simulation.scenario.nodes
        if unknown := [name for name in spec.switched if name not in nodes]:
            raise Refused(Problem(f"the scenario has no node {unknown[0]}. Declare it.", "bmc"))
        if spec.borrows and not spec.gpu:
            message = f'say what a node of the pool {spec.name} has, like "gpu: H100:8".'
            raise Refused(Problem(message, "gpu"))
        if spec.borrows:
            return _cloud_offers(spec)
        return tuple(Offer(name, nodes[name], nodes=(name,)) for name in spec.switched)

    def _decided(self, _: list[Event], decision: Decision) -> None:
        for change in decision.changes:
            before, after = change.before, change.after
            if type(after) is Machine and after.stage is not getattr(before, "stage", None):
                if after.stage is MachineStage.REQUESTED:
                    self._start(after)
                elif after.stage is MachineStage.RETURNING:
                    self._clock.after(RETURN_NS, self._end, after)

    def _start(self, machine: Machine) -> None:
        """An instance costs from its start, and not from its joining."""
        shortages, now = _facts(self._specs[machine.pool]).shortages, self._clock.now
        if not machine.prepaid and any(s.at <= now < s.at + s.lasts for s in shortages):
            declined = Requested(machine.pool, (machine.id,), 0, "it is short of nodes", True)
            self._simulation.post(declined)
            return
        self._instances[machine.pool][machine.id] = InstanceState.HELD
        self._bill(machine, 1)
        self._starts.append(self._clock.now)
        self._simulation.post(Requested(machine.pool, (machine.id,), 0))
        self._clock.after(self._specs[machine.pool].lead_time, self._boot, machine)

    def _boot(self, machine: Machine) -> None:
        spec, simulation = self._specs[machine.pool], self._simulation
        if self._instances[spec.name].get(machine.id) is InstanceState.HELD:
            hardware = simulation.scenario.nodes.get(machine.id) or expected(
                simulation.engine.state, Pool(spec), self._offers[spec.name][0]
            )
            ends_ns = self._clock.now + spec.max_duration if spec.max_duration else NEVER
            joined = NodeJoined(machine.id, hardware, pool=spec.name)
            simulation.machines.join(replace(joined, expires_ns=ends_ns))

    def _end(self, machine: Machine) -> None:
        if machine.standing:
            self._instances[machine.pool][machine.id] = InstanceState.GONE
        else:
            del self._instances[machine.pool][machine.id]
        self._bill(machine, -1)
        self._simulation.machines.cut_power(machine.id)
        self._simulation.post(NodeSilent(machine.id))
        self._list_instances(machine.pool)

    def _list_instances(self, pool: str) -> None:
        instances = tuple(Instance(name, state) for name, state in self._instances[pool].items())
        offers = tuple(
            replace(offer, prepaid_left=offer.prepaid_left - self._taken[pool, offer.name])
            if offer.prepaid_left
            else offer
            for offer in self._offers[pool]
            if offer.ends_ns > self._clock.now
        )
        self._simulation.post(InventoryListed(pool, Inventory(offers, instances), self._clock.now))

    def _bill(self, machine: Machine, times: int) -> None:
        self._taken[machine.pool, machine.offer] += times
        if not machine.standing:
            now, gpus = self._clock.now, machine.gpus * times
            (self._prepaid if machine.prepaid else self._rented).shift(now, gpus)
            self._costs[machine.pool].shift(now, gpus * machine.rent_micro / 10**6)

    def _figures(self, from_s: float, to_s: float) -> dict[str, Any]:
        """What is prepaid is spent whatever happens, so it is in neither rent nor rented hours."""

        def hours(*tallies: Tally) -> float:
            return round(sum(float(t.sums(np.array([from_s, to_s]))[0]) for t in tallies) / 3600, 2)

        figures = {
            "rented_gpu_hours": hours(self._rented),
            "rent": hours(*self._costs.values()),
            "rent_by_pool": {name: hours(cost) for name, cost in self._costs.items()},
            "node_starts": sum(at_ns >= from_s * SECOND for at_ns in self._starts),
        }
        if any(_facts(spec).prepaid for spec in self._specs.values()):
            figures["prepaid_gpu_hours"] = hours(self._prepaid)
        return figures


def _facts(spec: PoolSpec) -> PoolSimulation:
    return spec.simulate or PoolSimulation()


def _cloud_offers(spec: PoolSpec) -> tuple[Offer, ...]:
    facts = _facts(spec)
    hardware = Hardware(cache_mib=AMPLE_HOST.cache_mib if facts.cache is None else facts.cache)
    price = spec.spot_price if isinstance(spec, CloudPoolSpec) and spec.spot else None
    prepaid = (
        Offer(
            f"prepaid-{number}",
            hardware,
            starts_ns=each.at,
            ends_ns=NEVER if each.lasts is None else each.at + each.lasts,
            prepaid_left=each.nodes,
        )
        for number, each in enumerate(facts.prepaid, 1)
    )
    return Offer("node", hardware, price), *prepaid
