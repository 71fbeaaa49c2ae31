"""Every price that has been in force, and which one holds for a resource at a moment."""

from collections.abc import Iterable
from datetime import UTC

from msgspec import Struct
from msgspec.structs import replace

from tidelane.accounting.timesheet import Account, Resource
from tidelane.model.calendar import parse_moment
from tidelane.model.hardware import model_words
from tidelane.model.specs.base import Spec
from tidelane.model.specs.money import MICRO, PriceSpec
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.units import NEVER


class PriceRule(Struct, frozen=True, omit_defaults=True):
    source: str
    """The declaration that set it: `price/NAME` or `pool/NAME`."""
    micros: int | None
    """Per GPU-hour."""
    pool: str | None = None
    model: str | None = None
    tier: str | None = None
    since_ns: int = 0
    until_ns: int = NEVER
    cpu: int | None = None
    """Per core-hour."""
    memory: int | None = None
    """Per GiB-hour."""

    def of(self, resource: Resource) -> int | None:
        return {"gpu": self.micros, "cpu": self.cpu, "memory": self.memory}[resource]

    @property
    def declared(self) -> bool:
        return self.source.startswith("price/")

    @property
    def rank(self) -> tuple[bool, bool, bool, bool, int]:
        return bool(self.pool), self.declared, bool(self.model), bool(self.tier), self.since_ns


class Prices(Struct, frozen=True):
    history: tuple[PriceRule, ...] = ()
    currency: str = "USD"

    def at(self, at_ns: int, held: Account, tier: str | None = None) -> int | None:
        """What work of a tier pays or, without one, the fleet's cost. None if nothing says."""
        matching = (
            price
            for price in self.history
            if price.since_ns <= at_ns < price.until_ns and price.of(held.resource) is not None
            if price.pool in (None, held.pool) and price.tier in (None, tier)
            if price.model is None or price.model.upper() in model_words(held.model)
        )
        best = max(matching, key=lambda price: price.rank, default=None)
        if held.quoted and not (best and best.pool and best.declared):
            return held.quoted if held.resource == "gpu" else None
        return best.of(held.resource) if best else None

    def counts(self, at_ns: int, held: Account) -> bool:
        """Statements show all GPU time, but CPU and memory only while they have a price."""
        prices = (self.at(at_ns, held, tier) for tier in ("online", "offline"))
        return held.resource == "gpu" or any(price is not None for price in prices)

    def changes(self, start_ns: int, end_ns: int) -> set[int]:
        moments = {at_ns for price in self.history for at_ns in (price.since_ns, price.until_ns)}
        return {at_ns for at_ns in moments if start_ns < at_ns < end_ns}

    def following(self, specs: Iterable[Spec], now_ns: int) -> "Prices":
        """The history once these are all the declarations. The past changes only by `since`."""
        current = {price.source: price for price in self.history if price.until_ns == NEVER}
        # A deleted pool keeps its price, since its machines cost until they are seen gone.
        ends = {source: now_ns for source, price in current.items() if price.declared}
        added, currency = [], self.currency
        for spec in specs:
            source, since_ns = f"{spec.type}/{spec.name}", None
            if isinstance(spec, PriceSpec):
                price = PriceRule(source, spec.price, spec.pool, spec.gpu, spec.tier)
                price = replace(price, cpu=spec.cpu, memory=spec.memory)
                since_ns = parse_moment(spec.since, UTC) if spec.since else None
                currency = spec.currency or currency
            elif isinstance(spec, PoolSpec):
                price = PriceRule(source, round(spec.price * MICRO), spec.name)
            else:
                continue
            before = current.get(source)
            if before and before == replace(price, since_ns=since_ns or before.since_ns):
                ends.pop(source, None)
                continue
            ends[source] = since_ns or now_ns
            if price.micros or price.declared:
                added.append(replace(price, since_ns=ends[source]))
        cut = (
            replace(p, until_ns=min(p.until_ns, ends.get(p.source, NEVER))) for p in self.history
        )
        return Prices(
            (*(price for price in cut if price.since_ns < price.until_ns), *added), currency
        )
