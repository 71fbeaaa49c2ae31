"""The blocking calls to Azure. They run in a subprocess of the server.

An instance is a machine with its disk and its network interface, and its handle is the machine's
name. It is gone when all three are, so the sweep for orphans finds a disk as it does a machine.
"""

import hashlib
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeVar

from msgspec.structs import replace

from tidelane.model.fleet import Instance, InstanceState
from tidelane.model.hardware import Hardware
from tidelane.model.specs.pool_azure import AzurePoolSpec
from tidelane.model.units import NEVER, SECOND
from tidelane.pools.azure.sizes import Size, size_of
from tidelane.pools.azure.virtual_machine import (
    DISK_SUFFIX,
    INTERFACE_SUFFIX,
    SHORTAGES,
    description,
    reservation_id,
)
from tidelane.pools.cloud.client import CloudClient, CloudError, InstanceLaunch
from tidelane.pools.cloud.offers import Purchase, Reservation

T = TypeVar("T")

CLUSTER_TAG, POOL_TAG, NODE_TAG = "tidelane:cluster", "tidelane:pool", "tidelane:node"
REQUEST_TAG, OFFER_TAG = "tidelane:request", "tidelane:offer"
ALLOCATION_WAIT_S = 10.0
"""A creation takes minutes, and holds up the pool's other calls. A later failure is listed."""
VIEW_EVERY_S = 60.0
MAX_VIEWS = 10
"""For each listing. A list has no power states, so each machine's takes a call of its own."""

_NO_ZONE = "0"
_NOT_THERE = ("ResourceNotFound", "NotFound", "ParentResourceNotFound")
_RESERVATION = re.compile(
    r"/subscriptions/([^/]+)/resourceGroups/([^/]+)/providers/Microsoft.Compute"
    r"/capacityReservationGroups/([^/]+)/capacityReservations/([^/]+)",
    re.IGNORECASE,
)


class AzureClient(CloudClient[AzurePoolSpec]):
    NAME, MAX_BOOT_KIB = "Azure", 63
    PACKAGES = ("azure.identity", "azure.mgmt.compute", "azure.mgmt.network")

    def __init__(self, spec: AzurePoolSpec, cluster: str, server_url: str) -> None:
        from tidelane.pools.azure.sdk import Sdk

        super().__init__(spec, cluster, server_url)
        self._sdk = Sdk(spec.subscription or "")
        self._machines = self._sdk.compute.virtual_machines
        self.region, self.endpoint = spec.region or "", self._sdk.endpoint
        self._group = spec.resource_group or ""
        self._tags = {CLUSTER_TAG: cluster, POOL_TAG: spec.name}
        # Azure does not promise a disk its machine's tags, so names tell whose things are.
        self._mark = hashlib.sha256(f"{cluster}/{spec.name}".encode()).hexdigest()[:6]
        self._part = re.compile(rf"(.+-{self._mark}\d)(?:{DISK_SUFFIX}|{INTERFACE_SUFFIX}.*)")
        self._skus: dict[str, Mapping[str, Any]] = {}
        self._sizes: dict[str, Size] = {}
        self._listed: dict[str, Any] = {}
        self._leftovers: dict[str, list[tuple[Any, str]]] = {}
        """By machine that is gone: its parts, each with the SDK's operations for its kind."""
        self._views: dict[str, tuple[float, dict[str, str]]] = {}
        """By machine: when its statuses were read, and the message of each by its code."""

    def machine_type(self, name: str) -> Hardware | None:
        if not self._skus:
            with self._sdk.calling("the list of sizes"):
                skus = self._sdk.compute.resource_skus.list(filter=f"location eq '{self.region}'")
                self._skus = {
                    sku["name"].lower(): sku
                    for sku in skus
                    if sku.resource_type == "virtualMachines"
                }
        if not (sku := self._skus.get(name.lower())):
            return None
        self._sizes[name] = size_of(sku, self.spec)
        return self._sizes[name].hardware

    def zones(self, purchase: Purchase) -> Sequence[str]:
        possible = self._sizes[purchase.instance_type].zones
        zones = super().zones(purchase)
        return zones if purchase.reservation else [z for z in zones if not z or z in possible]

    def reservation(self, name: str) -> Reservation | None:
        path, found = _RESERVATION.fullmatch(reservation_id(self.spec, name)), None
        if path and path[1].lower() == (self.spec.subscription or "").lower():
            get = self._sdk.compute.capacity_reservations.get
            found = self._if_there(
                "a reservation", lambda: get(path[2], path[3], path[4], expand="instanceView")
            )
        if not found or found.location.lower() != self.region.lower():
            message = f"{self.region} has no capacity reservation {name}. Correct reservations."
            raise CloudError(message, certain=True)
        properties = found.get("properties", {})
        schedule = properties.get("scheduleProfile", {})
        if (ends_ns := _time_ns(schedule.get("end"), NEVER)) <= time.time_ns():
            return None
        starts_ns = _time_ns(schedule.get("start"), 0)
        use = properties.get("instanceView", {}).get("utilizationInfo", {})
        bought = found.sku.capacity or 0
        total = bought if starts_ns > time.time_ns() else use.get("currentCapacity", bought)
        left = max(total - len(use.get("virtualMachinesAllocated", ())), 0)
        zone = found.zones[0] if found.zones else ""
        return Reservation(name, found.sku["name"], zone, left, starts_ns, ends_ns)

    def instances(self) -> Iterator[Instance]:
        parts = self._parts()
        with self._sdk.calling("the list of machines"):
            listed = {vm.name or "": vm for vm in self._machines.list(self._group)}
        for name in (self._listed.keys() | parts.keys()) - listed.keys():
            if vm := self._machine(name):  # The list is a cache, and can lag.
                listed[name] = vm
        self._listed = {
            name: vm for name, vm in listed.items() if self._tags.items() <= (vm.tags or {}).items()
        }
        self._leftovers = {name: parts[name] for name in parts.keys() - listed.keys()}
        self._refresh_views()
        short = self._short_requests()
        for name, vm in self._listed.items():
            instance = self._instance(name, vm)
            if instance.state is not InstanceState.ENDING and vm.tags.get(REQUEST_TAG) in short:
                note = "given up, since Azure had no capacity for the rest of its request"
                instance = replace(instance, state=InstanceState.ENDING, note=note)
            yield instance
        for name in self._leftovers:
            yield Instance(_node_of(name), InstanceState.ENDING, name, "deleted in Azure")

    def start(
        self, purchase: Purchase, zone: str, launches: Sequence[InstanceLaunch]
    ) -> Iterator[str]:
        # Azure lets a reservation be overdrawn, and bills the excess as on-demand.
        if purchase.reservation:
            now = self.reservation(purchase.reservation.id)
            if not now or now.left < len(launches):
                raise CloudError("the reservation is full", short=True)
        fast, creations = self._sizes[purchase.instance_type].accelerated_networking, []
        # A machine that failed keeps its name until it is deleted, so each zone has another.
        names = [f"{each.node}-{self._mark}{zone or _NO_ZONE}" for each in launches]
        tags = (
            self.spec.tags | self._tags | {REQUEST_TAG: names[0], OFFER_TAG: purchase.name[-256:]}
        )
        for name, (node, script) in zip(names, launches, strict=True):
            body: Any = description(
                self.spec, purchase, zone, name, tags | {NODE_TAG: node}, script, fast
            )
            try:
                with self._sdk.calling("a new machine"):
                    creations.append(self._machines.begin_create_or_update(self._group, name, body))
            except CloudError as failure:
                failure.certain = not self._sdk.may_have_created
                if failure.short and not failure.certain:
                    yield name
                raise
            yield name
        self._await_allocation(creations)

    def delete(self, handle: str) -> None:
        """Parts that outlast their machine are listed as leftovers, and go in a later call."""
        if (vm := self._listed.get(handle)) and vm.provisioning_state == "Deleting":
            return
        for operations, name in self._leftovers.get(handle, [(self._machines, handle)]):
            try:
                with self._sdk.calling("a deletion"):
                    operations.begin_delete(self._group, name, polling=False)
            except CloudError as failure:
                # Azure holds the interface of a machine that failed for three minutes.
                if failure.code != "NicReservedForAnotherVm":
                    raise

    def _await_allocation(self, creations: Sequence[Any]) -> None:
        deadline_s = time.monotonic() + ALLOCATION_WAIT_S
        for creation in creations:
            try:
                with self._sdk.calling("a new machine"):
                    creation.wait(max(deadline_s - time.monotonic(), 0))
            except CloudError:
                if creation.status() == "Failed":  # Else only the asking failed.
                    raise

    def _parts(self) -> dict[str, list[tuple[Any, str]]]:
        disks, interfaces = self._sdk.compute.disks, self._sdk.network.network_interfaces
        with self._sdk.calling("the lists of disks and network interfaces"):
            found: list[Any] = [(disks, each) for each in disks.list_by_resource_group(self._group)]
            found += [(interfaces, each) for each in interfaces.list(self._group)]
        parts = defaultdict(list)
        for operations, each in found:
            if ours := self._part.fullmatch(each.name):
                parts[ours[1]].append((operations, each.name))
        return parts

    def _machine(self, name: str) -> Any:
        return self._if_there("a machine's state", lambda: self._machines.get(self._group, name))

    def _refresh_views(self) -> None:
        """Those that have failed come first, and then those that were read the longest ago."""
        now_s = time.monotonic()
        self._views = {name: self._views.get(name, (now_s, {})) for name in self._listed}
        due = {
            name: 0 if unexplained else read_s
            for name, (read_s, statuses) in self._views.items()
            if (unexplained := self._has_failed(name) and not _failure(statuses))
            or now_s - read_s >= VIEW_EVERY_S
        }
        for name in sorted(due, key=due.__getitem__)[:MAX_VIEWS]:
            with suppress(CloudError), self._sdk.calling("a machine's state"):
                statuses = self._machines.instance_view(self._group, name).statuses or ()
                self._views[name] = now_s, {each["code"]: each.message or "" for each in statuses}

    def _has_failed(self, name: str) -> bool:
        return bool(self._listed[name].provisioning_state == "Failed")

    def _short_requests(self) -> set[str]:
        """Those whose allocation failed after `start` had stopped waiting."""
        short = set()
        for name, vm in self._listed.items():
            statuses = self._views[name][1]
            if _failure(statuses).rpartition("/")[2] in SHORTAGES:
                self.note_shortage(vm.tags.get(OFFER_TAG, ""), vm.zones[0] if vm.zones else "")
                short.add(vm.tags.get(REQUEST_TAG, name))
        return short

    def _instance(self, name: str, vm: Any) -> Instance:
        statuses, state, note = self._views[name][1], InstanceState.ENDING, ""
        if vm.provisioning_state == "Deleting":
            note = "evicted by Azure" if vm.priority == "Spot" else "deleted in Azure"
        elif vm.provisioning_state == "Creating":
            state, note = InstanceState.PENDING, "Azure is creating it"
        elif (code := _failure(statuses)) and "PowerState/running" not in statuses:
            # One that runs has failed only in an extension, such as a policy adds.
            note = f"not made by Azure: {code.rpartition('/')[2]}: {statuses[code][:200]}"
        elif any(each.startswith(("PowerState/stop", "PowerState/dealloc")) for each in statuses):
            note = "stopped in Azure"
        else:
            unexplained = self._has_failed(name) and not code
            state = InstanceState.PENDING if unexplained else InstanceState.HELD
        return Instance(_node_of(name), state, name, note)

    def _if_there(self, purpose: str, get: Callable[[], T]) -> T | None:
        try:
            with self._sdk.calling(purpose):
                return get()
        except CloudError as failure:
            if failure.code not in _NOT_THERE:
                raise
            return None


def _node_of(name: str) -> str:
    return name.rpartition("-")[0]


def _failure(statuses: Mapping[str, str]) -> str:
    return next((code for code in statuses if code.startswith("ProvisioningState/failed")), "")


def _time_ns(written: str | None, default: int) -> int:
    """A date alone is taken for its first moment in UTC, which for an end is on the safe side."""
    if not written:
        return default
    moment = datetime.fromisoformat(written)
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()) * SECOND
