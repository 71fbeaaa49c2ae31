"""What new nodes for a workload would cost from each source, and which source is best."""

from collections.abc import Sequence
from typing import NamedTuple

from tidelane.core.placement.feasibility import selector_of
from tidelane.core.provisioning.offers import expected
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.data import Transfer
from tidelane.core.state.pools import Pool
from tidelane.core.state.resources import all_free, fits
from tidelane.model.fleet import Offer
from tidelane.model.records import Workload
from tidelane.model.specs.dataset import SITE_LABEL
from tidelane.model.specs.node_choice import SITE_IN, satisfies
from tidelane.model.units import HOUR, roughly

_SITE_TERMS = ("pool", SITE_LABEL, SITE_IN)


class Source(NamedTuple):
    pool: Pool
    offer: Offer

    @property
    def is_last_resort(self) -> bool:
        """A cluster is made to grow only when no node that it has will do."""
        return self.pool.spec.autoscaled and self.offer.nodes is None

    @property
    def rent_micro(self) -> int:
        """Per GPU-hour, beyond what is paid anyway."""
        return 0 if self.offer.prepaid else self.pool.price_micro(self.offer)


class Quote(NamedTuple):
    """For one node."""

    source: Source
    gpus: int
    stay_ns: int
    transfer: Transfer
    shortages: float
    beside: tuple[Source, ...] = ()
    """Reservations of its pool that hold a part of the gang."""
    rented_share: float = 1.0
    """The rest of the gang. The rent is then the average over all its nodes."""

    @property
    def hourly_micro(self) -> int:
        return self.source.rent_micro * max(self.gpus, 1)

    @property
    def boot_ns(self) -> int:
        """Each recent shortage stands for one more request that comes to nothing."""
        return round(self.source.pool.spec.lead_time * (1 + self.shortages))

    @property
    def rent_micro(self) -> int:
        held_ns = self.source.pool.spec.lead_time + self.transfer.duration_ns + self.stay_ns
        return round(self.hourly_micro * held_ns // HOUR * self.rented_share)


def quote(state: ClusterState, source: Source, workload: Workload, stay_ns: int) -> Quote | None:
    """None if its nodes are too small, or at a site that the work may not use."""
    pool, offer = source
    node = offer.nodes[0] if offer.nodes else ""
    hardware = expected(state, pool, offer, node)
    if not fits(all_free(hardware), hardware, workload.shape):
        return None
    labels = {"pool": pool.spec.name, **dict(hardware.labels)}
    terms = (term for term in selector_of(state, workload) if term[0] in _SITE_TERMS)
    # Named nodes may differ from the first of them, which the dry run finds out.
    if not (node or SITE_LABEL in offer.alike or all(satisfies(labels, *term) for term in terms)):
        return None
    transfer = state.data.transfer(workload.spec.data, labels.get(SITE_LABEL), node) or Transfer()
    shortages = pool.shortages_at(source.rent_micro, state.now)
    return Quote(source, len(hardware.devices), stay_ns, transfer, shortages)


def best_first(quotes: Sequence[Quote], workload: Workload) -> list[Quote]:
    """Online work takes the quickest source. Offline work takes the cheapest, and counts an hour
    of waiting as an hour of the cheapest rent. Neither rents to save a prepaid node's boot.
    """
    rented = [each for each in quotes if each.source.rent_micro]
    hourly_micro = min((each.hourly_micro for each in rented), default=0)

    def terms(each: Quote) -> tuple[int, int, bool, int]:
        boot_ns, prepaid = each.boot_ns, each.source.offer.prepaid
        if prepaid:
            boot_ns = min((boot_ns, *(other.boot_ns for other in rented)))
        wait_ns = boot_ns + each.transfer.duration_ns
        money = each.rent_micro + each.transfer.price_micro
        if workload.spec.tier == "online":
            return wait_ns, money, not prepaid, each.gpus
        counted_ns = wait_ns if each.source.rent_micro else each.transfer.duration_ns
        return money + hourly_micro * counted_ns // HOUR, wait_ns, not prepaid, each.gpus

    return sorted(quotes, key=terms)


def reason_for(source: Source, ranked: Sequence[Quote], workload: Workload) -> str:
    """The quote that won, beside the best of those from another pool or at another price."""
    place = next(place for place, each in enumerate(ranked) if each.source == source)
    rivals = (
        each
        for each in ranked[place + 1 :]
        if each.source.pool is not source.pool or each.source.rent_micro != source.rent_micro
    )
    if (rival := next(rivals, None)) is None:
        return f"the only choice: {_terms(ranked[place])}"
    merit = "quickest" if workload.spec.tier == "online" else "cheapest"
    other = f"{rival.source.pool.spec.name} ({rival.source.offer.name})"
    return f"the {merit}: {_terms(ranked[place])}. Next was {other}: {_terms(rival)}"


def _terms(quote: Quote) -> str:
    transfer, rent = quote.transfer, f"{quote.rent_micro / 10**6:,.2f}"
    if quote.source.rent_micro:
        terms = [f"{rent} to rent a node for {roughly(quote.stay_ns)} of work"]
    else:
        terms = ["prepaid" if quote.source.offer.prepaid else "no rent"]
    if quote.beside:
        terms[0] += " (on average, since some of the gang's nodes are prepaid)"
    if transfer.price_micro:
        terms.append(f"{transfer.price_micro / 10**6:,.2f} to fetch the data")
    terms.append(f"ready in {roughly(quote.boot_ns + transfer.duration_ns)}")
    if quote.shortages:
        terms.append("short of nodes lately")
    return ", ".join(terms)
