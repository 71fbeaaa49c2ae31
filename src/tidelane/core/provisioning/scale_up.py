"""Scaling up: choosing machines for unschedulable work, by price and by lead time."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from tidelane.core.provisioning.dry_run import UPCOMING, DryRun
from tidelane.core.provisioning.offers import expected
from tidelane.core.provisioning.unschedulable import Need, may_rent
from tidelane.core.scheduling.backfill import earliest_nodes, emptiest_first
from tidelane.core.state.pools import Pool
from tidelane.core.state.resources import all_free, fits
from tidelane.model.fleet import Machine, Offer
from tidelane.model.records import Workload
from tidelane.model.specs.node_choice import IN, NOT_IN, satisfies
from tidelane.model.states import ClosedBy
from tidelane.model.units import NEVER

MAX_TRIES = 8192


class Source(NamedTuple):
    pool: Pool
    offer: Offer

    @property
    def is_last_resort(self) -> bool:
        """A cluster is made to grow only when no node that it has will do."""
        return self.pool.spec.autoscaled and self.offer.nodes is None


class ScaleUp:
    def __init__(self, dry_run: DryRun) -> None:
        self._dry_run, self._state, self._pools = dry_run, dry_run.state, dry_run.pools
        self.wanted: dict[str, Machine] = {}
        self.awaited: dict[str, str] = {}
        self.again_ns = NEVER
        """When some work's patience ends."""
        self._held = Counter(machine.pool for machine in self._pools.machines.values())
        self._sources = [
            Source(pool, offer)
            for pool in self._pools.by_name.values()
            for offer in pool.offers or ()
            if pool.may_ask_for(offer, self._state.now)
        ]

    def can_add_nodes(self) -> bool:
        return any(self._headroom(source.pool) > 0 for source in self._sources)

    def provide(self, need: Need) -> None:
        ranked: list[Source] | None = None
        for workload in need.workloads:
            if self._dry_run.tries > MAX_TRIES:
                return
            nodes = self._dry_run.schedule(workload)
            if not nodes and self.can_add_nodes():
                ranked = self._ranked(workload) if ranked is None else ranked
                usual = [source for source in ranked if not source.is_last_resort]
                nodes = (
                    self._add_from_first(usual, workload)
                    or self._add_mixed_nodes(usual, workload)
                    or self._add_from_first([s for s in ranked if s.is_last_resort], workload)
                )
            if not nodes:
                return
            for node in nodes:
                machine = self.wanted.get(node) or self._pools.machines.get(node)
                if machine and machine.stage in UPCOMING:
                    self.awaited[workload.id] = machine.pool

    def top_up(self, pool: Pool, missing: int) -> None:
        """Add nodes that no work has asked for: a pool's minimum and its reserve."""
        for source in sorted(self._sources, key=lambda s: s.pool.price_micro(s.offer)):
            while source.pool is pool and missing > 0 and (more := self._machines(source, 1)):
                self._keep(more)
                missing -= 1

    def _ranked(self, workload: Workload) -> list[Source]:
        """Online work takes the quickest source; offline work has time for the cheapest."""
        online, ranked = workload.spec.tier == "online", []
        size = workload.spec.nodes.min
        for place, source in enumerate(self._sources):
            pool, offer = source
            hardware = expected(self._state, pool, offer, offer.nodes[0] if offer.nodes else "")
            if not fits(all_free(hardware), hardware, workload.shape):
                continue
            price = pool.price_micro(offer)
            if price and pool.spec.borrows and not may_rent(self._state, workload):
                continue
            if online or self._is_worth_it(pool, price, workload):
                bill = price * max(len(hardware.devices), 1) * size
                terms = (pool.spec.lead_time, bill) if online else (bill, pool.spec.lead_time)
                ranked.append((terms, len(hardware.devices), place))
        return [self._sources[place] for *_, place in sorted(ranked)]

    def _is_worth_it(self, pool: Pool, price: int, workload: Workload) -> bool:
        """Whether offline work should have a node from here, and not wait."""
        if pool.spec.online_only:
            return False
        if (until_ns := workload.submitted_ns + pool.spec.patience) > self._state.now:
            self.again_ns = min(self.again_ns, until_ns)
            return False
        if workload.is_service or not price:
            return True
        opening = earliest_nodes(self._state, workload, emptiest_first(self._state))
        return opening is None or opening.start_ns > self._state.now + pool.spec.lead_time

    def _add_from_first(self, sources: list[Source], workload: Workload) -> list[str]:
        return next(filter(None, (self._add_nodes(source, workload) for source in sources)), [])

    def _add_nodes(self, source: Source, workload: Workload) -> list[str]:
        size = workload.spec.nodes.min
        machines = self._machines(source, min(size, self._headroom(source.pool)), workload)
        # A gang may need fewer new nodes than it has members. The second pass asks for just those.
        while machines:
            mark = self._state.mark()
            for machine in machines:
                self._dry_run.add_node(*source, machine)
            nodes = self._dry_run.schedule(workload)
            used = [machine for machine in machines if machine.id in nodes]
            if used == machines:
                self._keep(machines)
                return nodes
            self._state.roll_back(mark)
            machines = [replace(machine, rank=rank) for rank, machine in enumerate(used)]
        return []

    def _add_mixed_nodes(self, ranked: list[Source], workload: Workload) -> list[str]:
        """A gang on named nodes of several kinds. One label is enough to make two kinds differ."""
        size = workload.spec.nodes.min
        named = [s for s in ranked if s.offer.nodes and not s.offer.together] if size > 1 else []
        if len(named) < 2:
            return []
        offered = [
            (source, machine)
            for source in named
            for machine in self._machines(source, min(size, self._headroom(source.pool)), workload)
        ]
        while offered:
            mark = self._state.mark()
            for source, machine in offered:
                self._dry_run.add_node(*source, machine)
            nodes = self._dry_run.schedule(workload)
            used = [(source, machine) for source, machine in offered if machine.id in nodes]
            counts = Counter(machine.pool for _, machine in used)
            if used == offered and all(counts[m.pool] <= self._headroom(s.pool) for s, m in used):
                for _, machine in used:
                    self._keep([machine])
                return nodes
            self._state.roll_back(mark)
            offered = used if used != offered else []
        return []

    def _machines(self, source: Source, count: int, work: Workload | None = None) -> list[Machine]:
        pool, offer = source
        if not 0 < count <= self._headroom(pool):
            return []
        request = self._pools.new_request()
        if offer.nodes is None:
            stem = f"{pool.spec.name[:40]}-{request}"
            names = [stem] if count == 1 else [f"{stem}-{rank}" for rank in range(count)]
        else:
            names, selector = [], work.shape.selector if work else ()
            by_name = [term for term in selector if term[0] in ("node", IN, NOT_IN)]
            for name in offer.nodes:
                wanted = all(satisfies({"node": name}, *term) for term in by_name)
                if wanted and self._is_available(pool, name):
                    names.append(name)
                    if len(names) == count:
                        break
        if not names:
            return []
        first = Machine(
            names[0],
            pool.spec.name,
            request,
            offer=offer.name,
            since_ns=self._state.now,
            gpus=len(expected(self._state, pool, offer, names[0]).devices),
            price_micro=pool.price_micro(offer),
            standing=offer.nodes is not None,
            together=offer.together,
            prepaid=offer.prepaid,
            ends_ns=offer.ends_ns,
        )
        return [replace(first, id=name, rank=rank) for rank, name in enumerate(names)]

    def _is_available(self, pool: Pool, name: str) -> bool:
        if name in self.wanted or name in self._pools.machines:
            return False
        node = self._state.nodes.get(name)
        unused = (
            node is None
            or node.closed_by is ClosedBy.NOT_BORROWED
            or (node.silent and not node.closed)
        )
        return unused and not pool.backing_off(name, self._state.now)

    def _keep(self, machines: list[Machine]) -> None:
        self.wanted |= {machine.id: machine for machine in machines}
        self._held[machines[0].pool] += len(machines)

    def _headroom(self, pool: Pool) -> int:
        return pool.spec.nodes.max - self._held[pool.spec.name]
