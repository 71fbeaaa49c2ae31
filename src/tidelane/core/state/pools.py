"""What is known of each pool. None of it is journaled: its provider tells it again."""

from dataclasses import dataclass, field

from tidelane.core.state.grouping import Grouping
from tidelane.core.state.store import StateStore
from tidelane.model.fleet import Machine, Offer
from tidelane.model.hardware import Hardware
from tidelane.model.records import Declaration
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.units import MILLISECOND, MINUTE, SECOND

FIRST_BACKOFF_NS = 30 * SECOND
MAX_BACKOFF_NS = 15 * MINUTE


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
    """None until its provider has answered."""
    failure: str = ""
    trouble: str = ""
    off: frozenset[str] = frozenset()
    """Named nodes that its provider last showed as gone."""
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
            # A placeholder ends like this even when it succeeds, and autoscalers back off too.
            placeholder = self.spec.autoscaled and not machine.standing
            count = last.count + 1 if last and not placeholder else 0
            wait_ns = min(FIRST_BACKOFF_NS << min(count, 16), MAX_BACKOFF_NS)
            self.backoffs[key] = Backoff(count, now_ns + wait_ns, reason)

    def backing_off(self, key: str, now_ns: int) -> bool:
        return key in self.backoffs and self.backoffs[key].until_ns > now_ns

    def may_ask_for(self, offer: Offer, now_ns: int) -> bool:
        """An offer also backs off while the same hardware with fewer constraints does."""
        if self.failure or self.backing_off(offer.name, now_ns):
            return False
        return not offer.alike or not any(
            self.backing_off(other.name, now_ns)
            for other in self.offers or ()
            if other.hardware == offer.hardware and set(other.alike) < set(offer.alike)
        )


class Pools:
    def __init__(self, state: StateStore) -> None:
        self._state = state
        self.by_name = {spec.name: Pool(spec) for spec in state.declared(PoolSpec)}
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
        state.watch(Machine, self._machine_changed)
        state.watch(Declaration, self._declaration_changed)

    def machines_of(self, pool: str) -> list[Machine]:
        return [self.machines[id_] for id_ in sorted(self.by_pool[pool])]

    def new_request(self) -> str:
        """An id that a restarted server will not make again, since its clock has moved on."""
        self._last_request = max(self._last_request + 1, self._state.now // MILLISECOND)
        return f"{self._last_request:x}"

    def _machine_changed(self, before: Machine | None, after: Machine | None) -> None:
        if before and not after:
            self.by_pool.discard(before.pool, before.id)
        elif after and not before:
            self.by_pool.add(after.pool, after.id)

    def _declaration_changed(self, *_: Declaration | None) -> None:
        self.redeclared = True


def declared_pool(state: StateStore, name: str) -> PoolSpec | None:
    declaration = state.declarations.get(f"pool/{name}")
    return declaration.spec if declaration and isinstance(declaration.spec, PoolSpec) else None
