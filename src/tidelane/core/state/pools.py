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
SHORTAGE_HALF_LIFE_NS = 30 * MINUTE
FORGOTTEN_BELOW = 0.1
MIN_PREPAID_STAY_NS = 15 * MINUTE
"""A block that ends sooner than this after a node could join is not begun."""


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
    shortages: dict[int, tuple[float, int]] = field(default_factory=dict)
    """How often nodes failed to come or were recalled, as of a time. It is kept by their rent, so
    that offers of one price stay in the order that the spec gives them.
    """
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
            if not (machine.standing or placeholder):
                rent = machine.rent_micro
                self.shortages[rent] = self.shortages_at(rent, now_ns) + 1, now_ns

    def shortages_at(self, rent_micro: int, now_ns: int) -> float:
        """Each counts less as it ages. Unlike a backoff, they outlast the next success."""
        count, at_ns = self.shortages.get(rent_micro, (0.0, now_ns))
        count *= 0.5 ** ((now_ns - at_ns) / SHORTAGE_HALF_LIFE_NS)
        return count if count >= FORGOTTEN_BELOW else 0.0

    def backing_off(self, key: str, now_ns: int) -> bool:
        return key in self.backoffs and self.backoffs[key].until_ns > now_ns

    def may_ask_for(self, offer: Offer, now_ns: int) -> bool:
        """An offer also backs off while the same hardware with fewer constraints does."""
        if self.failure or self.backing_off(offer.name, now_ns) or now_ns < offer.starts_ns:
            return False
        if offer.prepaid and offer.ends_ns < now_ns + self.spec.lead_time + MIN_PREPAID_STAY_NS:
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
        self.awaited: dict[str, Machine] = {}
        """A machine that is on its way, by the workload that waits for it."""
        self.passed_over: set[str] = set()
        """The first of each class of jobs with data for which the last sizing found no node."""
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

    def may_provide_for(self, job: str) -> bool:
        """If so, fetching its data to a busy node would be paid for in vain."""
        return job not in self.passed_over and any(p.spec.elastic for p in self.by_name.values())

    def prepaid_left(self, pool: str, offer: Offer) -> int:
        """Its provider's count, less the machines that the provider has yet to show."""
        unseen = sum(m.offer == offer.name and not m.seen for m in self.machines_of(pool))
        return max((offer.prepaid_left or 0) - unseen, 0)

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
