"""A cloud's machine types, markets and reservations as offers."""

from typing import NamedTuple

from msgspec.structs import replace

from tidelane.model.fleet import Offer
from tidelane.model.hardware import Hardware
from tidelane.model.specs.pool_cloud import CloudPoolSpec
from tidelane.model.units import NEVER

SPOT, ON_DEMAND, RESERVED = "spot", "on-demand", "reserved"
ZONE = "zone"


class Reservation(NamedTuple):
    id: str
    instance_type: str
    zone: str
    left: int
    starts_ns: int = 0
    ends_ns: int = NEVER


class Purchase(NamedTuple):
    """What an offer stands for."""

    instance_type: str
    market: str
    reservation: Reservation | None = None

    @property
    def name(self) -> str:
        name = f"{self.instance_type}/{self.market}"
        return f"{name}/{self.reservation.id}" if self.reservation else name


def purchases_of(spec: CloudPoolSpec, reservations: list[Reservation]) -> list[Purchase]:
    """What is prepaid comes first, and spot on every type comes before on-demand on any."""
    prepaid = [Purchase(each.instance_type, RESERVED, each) for each in reservations]
    markets = {True: [SPOT], False: [ON_DEMAND], "prefer": [SPOT, ON_DEMAND]}[spec.spot]
    rented = [Purchase(name, market) for market in markets for name in spec.instance_type]
    return prepaid if spec.reserved_only else prepaid + rented


def offer_of(
    spec: CloudPoolSpec, region: str, purchase: Purchase, hardware: Hardware, zoned: bool
) -> Offer:
    """With `zoned`, its nodes will have the label `zone`."""
    labels = {"instance_type": purchase.instance_type, "market": purchase.market, "region": region}
    hardware = replace(hardware, labels=tuple(sorted((dict(hardware.labels) | labels).items())))
    price = {SPOT: spec.spot_price, RESERVED: spec.reserved_price}.get(purchase.market)
    offer = Offer(purchase.name, hardware, price, alike=(ZONE,) if zoned else ())
    if held := purchase.reservation:
        return replace(
            offer, prepaid_left=held.left, starts_ns=held.starts_ns, ends_ns=held.ends_ns
        )
    return offer
