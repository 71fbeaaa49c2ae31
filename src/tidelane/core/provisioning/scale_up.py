"""Scaling up: choosing machines for unschedulable work, from the best source that will do."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from tidelane.core.provisioning.dry_run import UPCOMING, DryRun
from tidelane.core.provisioning.offers import expected
from tidelane.core.provisioning.quotes import Quote, Source, best_first, quote, reason_for
from tidelane.core.provisioning.unschedulable import Need, may_rent
from tidelane.core.scheduling.backfill import earliest_nodes, emptiest_first
from tidelane.core.state.pools import Pool
from tidelane.model.fleet import Machine
from tidelane.model.records import Workload
from tidelane.model.specs.node_choice import IN, NOT_IN, satisfies
from tidelane.model.states import ClosedBy
from tidelane.model.units import HOUR, NEVER

MAX_TRIES = 8192
USUAL_STAY_NS = 4 * HOUR
"""How long a node is expected to be kept, for work with no shorter time limit."""

Request = tuple[Source, list[Machine]]


class ScaleUp:
    def __init__(self, dry_run: DryRun) -> None:
        self._dry_run, self._state, self._pools = dry_run, dry_run.state, dry_run.pools
        self.wanted: dict[str, Machine] = {}
        self.awaited: dict[str, Machine] = {}
        offered = [Source(p, o) for p in self._pools.by_name.values() for o in p.offers or ()]
        starts = (s.offer.starts_ns for s in offered if s.offer.starts_ns > self._state.now)
        self.again_ns = min(starts, default=NEVER)
        """When a block starts, or some work's patience ends."""
        self._held = Counter(machine.pool for machine in self._pools.machines.values())
        self._sources = [s for s in offered if s.pool.may_ask_for(s.offer, self._state.now)]
        self._prepaid_left = {
            (pool.spec.name, offer.name): self._pools.prepaid_left(pool.spec.name, offer)
            for pool, offer in self._sources
            if offer.prepaid
        }

    def can_add_nodes(self) -> bool:
        return any(self._headroom(source) > 0 for source in self._sources)

    def provide(self, need: Need) -> None:
        quotes: list[Quote] | None = None
        for workload in need.workloads:
            if self._dry_run.tries > MAX_TRIES:
                return
            nodes = self._dry_run.schedule(workload)
            if not nodes and self.can_add_nodes():
                quotes = self._quotes(workload) if quotes is None else quotes
                nodes = self._add_best([q for q in quotes if self._headroom(q.source)], workload)
            if not nodes:
                return
            for node in nodes:
                machine = self.wanted.get(node) or self._pools.machines.get(node)
                if machine and machine.stage in UPCOMING:
                    self.awaited[workload.id] = machine

    def top_up(self, pool: Pool, missing: int) -> None:
        """Add nodes that no work has asked for: a pool's minimum and its reserve."""
        for source in sorted(self._sources, key=lambda source: source.rent_micro):
            while source.pool is pool and missing > 0 and (more := self._machines(source, 1)):
                self.keep(more, "part of its pool's minimum or reserve")
                missing -= 1

    def cheaper(
        self, job: Workload, rent_micro: int, stay_ns: int, pays: Callable[[Quote], bool]
    ) -> list[Quote]:
        """The sources below this rent to which a running job should move, best first."""
        state = self._state
        sources = (s for s in self._sources if s.rent_micro < rent_micro and self._headroom(s))
        quotes = (quote(state, s, job, stay_ns) for s in sources if not s.pool.spec.online_only)
        ranked = best_first([each for each in quotes if each and pays(each)], job)
        return [q for q in ranked if not q.source.rent_micro or may_rent(state, job)]

    def try_each(self, ranked: list[Quote], work: Workload) -> tuple[list[str], list[Request]]:
        """Place work on new nodes from the first that will do. The caller is to `keep` them."""
        ranked = self._with_reservations(ranked, work)
        tries = (self._try(option, work) for option in self._options(ranked, work.spec.nodes.min))
        return next((tried for tried in tries if tried[0]), ([], []))

    def _quotes(self, workload: Workload) -> list[Quote]:
        state, stay_ns = self._state, min(workload.time_limit_ns or NEVER, USUAL_STAY_NS)
        quotes = filter(None, (quote(state, source, workload, stay_ns) for source in self._sources))
        return best_first([each for each in quotes if self._is_worth_it(each, workload)], workload)

    def _is_worth_it(self, quote: Quote, workload: Workload) -> bool:
        """Whether the work should have a node from here, and not wait."""
        (pool, offer), rents = quote.source, quote.source.rent_micro > 0
        if rents and pool.spec.borrows and not may_rent(self._state, workload):
            return False
        if workload.spec.tier == "online":
            return True
        if pool.spec.online_only:
            return False
        until_ns = workload.submitted_ns + pool.spec.patience
        if until_ns > self._state.now and not offer.prepaid:
            self.again_ns = min(self.again_ns, until_ns)
            return False
        if workload.is_service or not (rents or quote.transfer.price_micro):
            return True
        opening = earliest_nodes(self._state, workload, emptiest_first(self._state))
        ready_ns = self._state.now + pool.spec.lead_time + quote.transfer.duration_ns
        return opening is None or opening.start_ns > ready_ns

    def _add_best(self, quotes: list[Quote], workload: Workload) -> list[str]:
        nodes, requests = self.try_each(quotes, workload)
        if len({source.offer.prepaid for source, _ in requests}) > 1:
            quotes = self._with_reservations(quotes, workload)
        for source, machines in requests:
            self.keep(machines, reason_for(source, quotes, workload))
        return nodes

    def _with_reservations(self, ranked: list[Quote], work: Workload) -> list[Quote]:
        """Adds quotes for a gang that fills small reservations, and takes the rest beside them."""
        size, small, mixed = work.spec.nodes.min, list[Source](), list[Quote]()
        for each in ranked:
            source = each.source
            few = tuple(other for other in small if other.pool is source.pool)
            if few and not source.is_last_resort:
                rest = max(size - sum(map(self._headroom, few)), 0)
                mixed.append(each._replace(beside=few, rented_share=rest / size))
            if source.offer.prepaid and self._headroom(source) < size:
                small.append(source)
        return best_first([*mixed, *ranked], work) if mixed else ranked

    def _options(self, ranked: list[Quote], size: int) -> Iterator[Sequence[Source]]:
        """The sets of sources to try for a gang of this size, best first."""
        yield from ([*q.beside, q.source] for q in ranked if not q.source.is_last_resort)
        sources = [each.source for each in ranked if not each.beside]
        usual = [source for source in sources if not source.is_last_resort]
        # One label is enough to make named nodes differ in kind.
        named = [s for s in usual if s.offer.nodes and not s.offer.together]
        if size > 1 and len(named) > 1:
            yield named
        yield from ([source] for source in sources if source.is_last_resort)

    def _try(self, sources: Sequence[Source], work: Workload) -> tuple[list[str], list[Request]]:
        """Returns the work's nodes, and the machines among them that are to be asked for."""
        size, requests = work.spec.nodes.min, list[Request]()
        for source in sources:
            if machines := self._machines(source, min(size, self._headroom(source)), work):
                requests.append((source, machines))
                size -= len(machines) if source.offer.prepaid else 0
        # A gang may need fewer new nodes than it has members. The second pass asks for just those.
        while requests:
            mark = self._state.mark()
            for source, machines in requests:
                for machine in machines:
                    self._dry_run.add_node(*source, machine)
            nodes = self._dry_run.schedule(work)
            used = [(s, some) for s, machines in requests if (some := _among(machines, nodes))]
            counts = Counter(machine.pool for _, machines in used for machine in machines)
            within_limits = all(counts[s.pool.spec.name] <= self._room(s.pool) for s, _ in used)
            if used == requests and within_limits:
                return nodes, requests
            self._state.roll_back(mark)
            requests = used if used != requests else []
        return [], []

    def _machines(self, source: Source, count: int, work: Workload | None = None) -> list[Machine]:
        pool, offer = source
        if not 0 < count <= self._headroom(source):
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
            ends_ns=offer.ends_ns if offer.prepaid else NEVER,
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

    def keep(self, machines: list[Machine], choice: str) -> None:
        self.wanted |= {machine.id: replace(machine, choice=choice) for machine in machines}
        first = machines[0]
        self._held[first.pool] += len(machines)
        if first.prepaid:
            self._prepaid_left[first.pool, first.offer] -= len(machines)

    def _room(self, pool: Pool) -> int:
        return max(pool.spec.nodes.max - self._held[pool.spec.name], 0)

    def _headroom(self, source: Source) -> int:
        room = self._room(source.pool)
        return min(room, self._prepaid_left.get((source.pool.spec.name, source.offer.name), room))


def _among(machines: list[Machine], nodes: list[str]) -> list[Machine]:
    used = (machine for machine in machines if machine.id in nodes)
    return [replace(machine, rank=rank) for rank, machine in enumerate(used)]
