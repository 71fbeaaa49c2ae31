"""The blocking side of a cloud's pool, which runs in a subprocess of the server.

`CloudClient` has the logic, and a cloud's subclass has the calls of its SDK.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ipaddress import ip_address
from typing import ClassVar, Generic, NamedTuple, TypeVar
from urllib.parse import urlsplit

from msgspec.structs import replace

from tidelane.model.errors import TidelaneError
from tidelane.model.fleet import Instance, InstanceState, Inventory, Offer
from tidelane.model.hardware import Hardware
from tidelane.model.specs.pool_cloud import CloudPoolSpec
from tidelane.pools.boot import boot_script
from tidelane.pools.cloud.offers import ZONE, Purchase, Reservation, offer_of, purchases_of
from tidelane.pools.provider import Declined

S = TypeVar("S", bound=CloudPoolSpec)

_LIVELIEST_LAST = (
    InstanceState.GONE,
    InstanceState.UNKNOWN,
    InstanceState.ENDING,
    InstanceState.PENDING,
    InstanceState.HELD,
)


class InstanceLaunch(NamedTuple):
    node: str
    boot_script: str


class CloudError(TidelaneError):
    """What a client raises in place of its SDK's errors."""

    def __init__(
        self, message: str, code: str = "", certain: bool = False, short: bool = False
    ) -> None:
        super().__init__(message)
        self.code = code
        self.certain = certain or short
        """The call did nothing."""
        self.short = short
        """The zone has no room, and another may have."""


class UnfitType(TidelaneError):
    """A machine type that lacks what the pool asks for. The pool's other types go on."""


class CloudClient(ABC, Generic[S]):
    NAME: ClassVar[str]
    PACKAGES: ClassVar[tuple[str, ...]]
    """Its SDK. Only the subprocess imports it."""
    MAX_BOOT_KIB: ClassVar[int]
    LISTS_THE_ENDED: ClassVar[bool] = False
    """An instance stays in the cloud's lists for a while after it is gone."""

    region: str
    endpoint: str
    """The URL of the cloud's API."""

    def __init__(self, spec: S, cluster: str, server_url: str) -> None:
        self.spec, self.cluster, self._server_url = spec, cluster, server_url
        self._types: dict[str, Hardware | str] = {}
        """What each machine type has, or why it cannot be used."""
        self._offers: dict[str, tuple[Purchase, Offer]] = {}
        self._handles: dict[str, list[str]] = {}
        """By node: its instances that were not gone at the last listing."""
        self._discarded: set[str] = set()
        """Begun in a zone that then ran short. A stale read may show them and not their heirs."""
        self._undeleted: set[str] = set()
        """Those of them that may still be there."""
        self._shortages: list[tuple[str, str]] = []
        """The offers and zones that ran short, the latest last."""

    @abstractmethod
    def machine_type(self, name: str) -> Hardware | None:
        """None if the pool's region has no such type."""

    @abstractmethod
    def instances(self) -> Iterable[Instance]:
        """All that carry the tags of this cluster and pool. Each has a handle of its own."""

    @abstractmethod
    def start(
        self, purchase: Purchase, zone: str, launches: Sequence[InstanceLaunch]
    ) -> Iterator[str]:
        """Yields the handle of every instance that it made, before it raises for another."""

    @abstractmethod
    def delete(self, handle: str) -> None:
        """It need not wait, and an instance that is not there is no error."""

    def zones(self, purchase: Purchase) -> Sequence[str]:
        """Where to try, in order. An empty name leaves the choice to the cloud."""
        return [purchase.reservation.zone] if purchase.reservation else self.spec.zones or [""]

    def zone_label(self, zone: str) -> str:
        """For a cloud whose `zones` are not the zones' own names."""
        return zone

    def reservation(self, name: str) -> Reservation | None:
        """None if it is over."""
        raise CloudError(f"Tidelane cannot use reservations on {self.NAME}. Remove reservations.")

    def list_instances(self) -> Inventory:
        troubles: list[str] = []
        purchases = purchases_of(self.spec, list(self._reservations(troubles)))
        names = dict.fromkeys(purchase.instance_type for purchase in purchases)
        self._types |= {name: self._look_up(name) for name in names if name not in self._types}
        instances, discarding = self._one_for_each_node(), bool(self._undeleted)
        if trouble := self._why_none_could_join():
            return Inventory((), instances, trouble, discarding)
        troubles += (found for name in names if isinstance(found := self._types[name], str))
        self._offers = {
            each.name: (each, offer_of(self.spec, self.region, each, hardware, self._zoned(each)))
            for each in purchases
            if isinstance(hardware := self._types[each.instance_type], Hardware)
        }
        offers = tuple(offer for _, offer in self._offers.values())
        return Inventory(offers, instances, next(iter(troubles), ""), discarding)

    def launch(self, name: str, tickets: Mapping[str, str]) -> None:
        """A node for each ticket, all in one zone. Zones that ran short lately are tried last."""
        if name not in self._offers:
            raise Declined(f"{name} is no longer on offer")
        purchase, offer = self._offers[name]
        lateness = {zone: n for n, (short, zone) in enumerate(self._shortages) if short == name}
        for zone in sorted(self.zones(purchase), key=lambda zone: lateness.get(zone, -1)):
            started: list[str] = []
            try:
                for handle in self.start(purchase, zone, self._launches(offer, zone, tickets)):
                    started.append(handle)
                return
            except CloudError as failure:
                for handle in started:
                    self.delete(handle)
                if failure.short:
                    self._discarded.update(started)
                    self._undeleted.update(started)
                    self.note_shortage(name, zone)
                elif failure.certain and not started:
                    raise Declined(str(failure)) from None
                else:
                    raise
        raise Declined(f"{self.NAME} has no capacity for {name} in any of its zones")

    def terminate(self, handles: Mapping[str, str]) -> None:
        """One at a time, since one handle that the cloud does not know yet could fail them all."""
        for node, known in handles.items():
            for handle in filter(None, self._handles.get(node, [known])):
                self.delete(handle)

    def note_shortage(self, offer: str, zone: str) -> None:
        self._shortages = [each for each in self._shortages if each != (offer, zone)]
        self._shortages.append((offer, zone))

    def _look_up(self, name: str) -> Hardware | str:
        unknown = f"{self.region} has no instance type {name}. Correct instance_type."
        try:
            return self.machine_type(name) or unknown
        except UnfitType as failure:
            return str(failure)

    def _zoned(self, purchase: Purchase) -> bool:
        return ZONE not in self.spec.labels and all(self.zones(purchase))

    def _launches(
        self, offer: Offer, zone: str, tickets: Mapping[str, str]
    ) -> list[InstanceLaunch]:
        if ZONE in offer.alike:
            labels = (*offer.hardware.labels, (ZONE, self.zone_label(zone)))
            offer = replace(offer, hardware=replace(offer.hardware, labels=labels))
        launches = [
            InstanceLaunch(node, boot_script(self.spec, offer, ticket))
            for node, ticket in tickets.items()
        ]
        if any(len(each.boot_script.encode()) > self.MAX_BOOT_KIB * 1024 for each in launches):
            limit = f"{self.NAME}'s limit of {self.MAX_BOOT_KIB}KiB"
            raise Declined(f"its boot data is above {limit}. Shorten setup.")
        return launches

    def _reservations(self, troubles: list[str]) -> Iterator[Reservation]:
        for name in dict.fromkeys(self.spec.reservations):
            try:
                if found := self.reservation(name):
                    yield found
            except CloudError as failure:
                # Left out after a passing error, it would make the pool rent what is paid for.
                if not failure.certain:
                    raise
                troubles.append(str(failure))

    def _one_for_each_node(self) -> tuple[Instance, ...]:
        by_node: dict[str, Instance] = {}
        handles = defaultdict(list)
        listed = sorted(self.instances(), key=lambda i: _LIVELIEST_LAST.index(i.state))
        if not self.LISTS_THE_ENDED:
            self._undeleted.clear()
        for instance in listed:
            gone = instance.state is InstanceState.GONE
            if instance.handle in self._discarded:
                if gone:
                    self._undeleted.discard(instance.handle)
                else:
                    self._undeleted.add(instance.handle)
                    self.delete(instance.handle)
                continue
            by_node[instance.machine] = instance
            if not gone:
                handles[instance.machine].append(instance.handle)
        self._handles = dict(handles)
        return tuple(by_node.values())

    def _why_none_could_join(self) -> str:
        if _is_local(self._server_url):
            if not _is_local(self.endpoint) and not self.spec.emulate_gpus:
                return (
                    f"instances cannot reach the server at {self._server_url}. "
                    "Start it with --listen, --advertise-url and --tls-cert."
                )
        elif not self._server_url.startswith("https:"):
            return "instances join only over TLS. Start the server with --tls-cert and --tls-key."
        return ""


def _is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
