"""What is known of each pool. None of it is journaled: the next survey tells it again."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from tidelane.core.admission.declarations import described, overlay
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.grouping import Grouping
from tidelane.model.errors import Refused
from tidelane.model.fleet import Machine, Offer
from tidelane.model.hardware import Hardware
from tidelane.model.records import Declaration, Record
from tidelane.model.specs.node import NodeSpec
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.units import MILLISECOND, MINUTE, SECOND

FIRST_BACKOFF_NS = 30 * SECOND
MAX_BACKOFF_NS = 15 * MINUTE
PLENTY = 10**9


@dataclass
class Backoff:
    count: int
    until_ns: int
    reason: str


@dataclass
class Pool:
    spec: PoolSpec
    lease_since_ns: int = 0
    offers: tuple[Offer, ...] | None = None
    """None until the first survey."""
    failure: str = ""
    trouble: str = ""
    off: frozenset[str] = frozenset()
    """Named nodes that the last survey showed as gone."""
    backoffs: dict[str, Backoff] = field(default_factory=dict)
    """By the offer or the named node that failed to come."""
    found: dict[str, Hardware] = field(default_factory=dict)
    """By offer: what the last of its nodes turned out to be."""

    def price_micro(self, offer: Offer) -> int:
        return round((self.spec.price if offer.price is None else offer.price) * 10**6)

    def back_off(self, machine: Machine, now_ns: int, reason: str) -> None:
        key = machine.id if machine.standing else machine.offer
        last = self.backoffs.get(key)
        if not last or last.until_ns <= now_ns:
            count = last.count + 1 if last else 0
            wait_ns = min(FIRST_BACKOFF_NS << min(count, 16), MAX_BACKOFF_NS)
            self.backoffs[key] = Backoff(count, now_ns + wait_ns, reason)

    def resting(self, key: str, now_ns: int) -> bool:
        return key in self.backoffs and self.backoffs[key].until_ns > now_ns

    def may_ask_for(self, offer: Offer, now_ns: int) -> bool:
        """What failed to come will not come on stricter terms, so those rest with it."""
        if self.failure or self.resting(offer.name, now_ns):
            return False
        return not offer.alike or not any(
            self.resting(other.name, now_ns)
            for other in self.offers or ()
            if other.hardware == offer.hardware and set(other.alike) < set(offer.alike)
        )


class Pools:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.pools = {spec.name: Pool(spec) for spec in state.declared(PoolSpec)}
        self.machines = state.table(Machine)
        self.by_pool: Grouping[str] = Grouping()
        self.awaited: dict[str, str] = {}
        """The pool from which a node is on its way, by the workload that waits for it."""
        self.stale = True
        """Whether something has happened that the last sizing did not see."""
        self.redeclared = True
        self._last_request = max(
            (int(m.request or "0", 16) for m in self.machines.values()), default=0
        )
        for machine in self.machines.values():
            self.by_pool.add(machine.pool, machine.id)
        state.watchers.append(self._swapped)

    def machines_of(self, pool: str) -> list[Machine]:
        return [self.machines[id_] for id_ in sorted(self.by_pool[pool])]

    def new_request(self) -> str:
        """An id that a restarted server will not make again, since its clock has moved on."""
        self._last_request = max(self._last_request + 1, self._state.now // MILLISECOND)
        return f"{self._last_request:x}"

    def _swapped(self, before: Record | None, after: Record | None) -> None:
        if isinstance(before, Machine) and not after:
            self.by_pool.discard(before.pool, before.id)
        elif isinstance(after, Machine) and not before:
            self.by_pool.add(after.pool, after.id)
        elif isinstance(after or before, Declaration):
            self.redeclared = True


def declared_pool(state: ClusterState, name: str) -> PoolSpec | None:
    declaration = state.declarations.get(f"pool/{name}")
    return declaration.spec if declaration and isinstance(declaration.spec, PoolSpec) else None


def with_pool_facts(hardware: Hardware, spec: PoolSpec) -> Hardware:
    """Fills in what is not known of a node from its pool's spec."""
    facts = NodeSpec.model_construct(
        gpu=spec.gpu,
        gpu_memory=None if hardware.devices else spec.gpu_memory,
        cpu=hardware.cpu_milli or spec.cpu,
        memory=hardware.memory_mib or spec.memory,
        labels=spec.labels,
    )
    return overlay(hardware, facts)


def expected(state: ClusterState, pool: Pool, offer: Offer, node: str = "") -> Hardware:
    """What a node of this offer will probably be when it joins."""
    hardware = offer.hardware
    if found := pool.found.get(offer.name):
        hardware = replace(found, labels=hardware.labels)
    try:
        hardware = described(state, node, with_pool_facts(hardware, pool.spec))
    except Refused:  # A model whose memory is not known is taken for no GPU.
        return hardware
    return replace(
        hardware, cpu_milli=hardware.cpu_milli or PLENTY, memory_mib=hardware.memory_mib or PLENTY
    )


def kinds_on_offer(state: ClusterState) -> Iterator[Hardware | None]:
    """Each kind of node that a pool could provide, and None for a pool that cannot say yet."""
    for spec in state.declared(PoolSpec):
        pool = state.pools.pools.get(spec.name)
        if not spec.elastic:
            continue
        if pool and pool.spec == spec and pool.offers:
            for offer in pool.offers:
                hardware = expected(state, pool, offer, offer.nodes[0] if offer.nodes else "")
                yield hardware if hardware.devices or hardware.cpu_milli < PLENTY else None
        else:
            hardware = expected(state, Pool(spec), Offer(""))
            yield hardware if hardware.devices else None
