"""The blocking calls to Compute Engine. They run in a subprocess of the server."""

import re
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tidelane.model.fleet import Instance, InstanceState
from tidelane.model.hardware import Hardware
from tidelane.model.specs.pool_gce import NAME, GcePoolSpec
from tidelane.pools.cloud.client import CloudClient, CloudError, InstanceLaunch
from tidelane.pools.cloud.offers import Purchase, Reservation
from tidelane.pools.gce import inventory
from tidelane.pools.gce.api import ComputeApi, Json, failure_of
from tidelane.pools.gce.inventory import last_part
from tidelane.pools.gce.settings import instance_body, own_labels

WAIT_S = 20.0
"""How long a launch waits to hear that its zone is short. Listings follow it from then on."""
WAITS_S = 50.0
"""For all launches between two listings. They take turns, and each must end in its time-out."""
POLL_S = 1.0


class _Insert(NamedTuple):
    node: str
    offer: str
    zone: str
    name: str
    operation: Json

    @property
    def handle(self) -> str:
        return f"{self.zone}/{self.name}"

    @property
    def done(self) -> bool:
        return bool(self.operation["status"] == "DONE")


class GceClient(CloudClient[GcePoolSpec]):
    NAME = "Compute Engine"
    PACKAGES = ("googleapiclient",)
    MAX_BOOT_KIB = 256

    def __init__(self, spec: GcePoolSpec, cluster: str, server_url: str) -> None:
        super().__init__(spec, cluster, server_url)
        self._api = ComputeApi(spec)
        self.region, self.endpoint = spec.region or "", self._api.endpoint
        if not (region := self._api.find("regions.get", region=self.region)):
            raise CloudError(
                f"there is no region {self.region} for the project {self._api.project}. "
                "Correct region or project."
            )
        self._zones = spec.zones or sorted(map(last_part, region["zones"]))
        self._zones_with: dict[str, list[str]] = {}
        """By machine type."""
        self._delivered: dict[str, Json] = {}
        """The reservations that instances can be started in."""
        self._unfinished: list[_Insert] = []
        self._waited_s = 0.0

    def machine_type(self, name: str) -> Hardware | None:
        reserved = (each.split("/")[-2] for each in self.spec.reservations)
        found = {
            zone: resource
            for zone in dict.fromkeys((*self._zones, *reserved))
            if re.fullmatch(NAME, name)
            and (resource := self._api.find("machineTypes.get", zone=zone, machineType=name))
        }
        self._zones_with[name] = [zone for zone in self._zones if zone in found]
        return next((inventory.hardware_of(r, self.spec.gpu_memory) for r in found.values()), None)

    def reservation(self, name: str) -> Reservation | None:
        *owner, zone, last = name.split("/")
        place = {"project": owner[0] if owner else self._api.project, "zone": zone}
        self._delivered.pop(name, None)
        promise, found = None, self._api.find("reservations.get", **place, reservation=last)
        if not _is_ready(found):
            if future := self._api.find("futureReservations.get", **place, futureReservation=last):
                promise = inventory.promise_of(name, future)
                for link in future["status"].get("autoCreatedReservations", ())[:1]:
                    found = self._api.find("reservations.get", **place, reservation=last_part(link))
            elif not found:
                message = f"{zone} has no reservation {last}. Correct reservations."
                raise CloudError(message, certain=True)
        if not (found and _is_ready(found)):
            return promise
        if "instanceProperties" not in found.get("specificReservation", {}):
            message = f"the reservation {name} is not for a machine type. Remove it."
            raise CloudError(message, certain=True)
        self._delivered[name] = found
        return inventory.reservation_of(name, found)

    def instances(self) -> list[Instance]:
        self._waited_s = 0
        # Operations are read first, so that an instance whose insert has ended is in the list.
        inserts = [self._polled(insert) for insert in self._unfinished]
        labels = own_labels(self.spec, self.cluster)
        ours = " ".join(f'(labels.{key} = "{value}")' for key, value in labels.items())
        found: dict[str, Instance] = {}
        for page in self._api.pages("instances.aggregatedList", filter=ours):
            for scope in map(last_part, page.get("unreachables", ())):
                if scope.startswith(f"{self.region}-"):
                    raise CloudError(f"Compute Engine cannot list the instances in {scope}")
            for scoped in page.get("items", {}).values():
                listed = map(inventory.instance_of, scoped.get("instances", ()))
                found |= {instance.handle: instance for instance in listed}
        for insert in inserts:
            if failure := failure_of(insert.operation):
                if failure.short:
                    self.note_shortage(insert.offer, insert.zone)
                state, note = InstanceState.GONE, f"not started: {failure}"
            else:
                state, note = InstanceState.UNKNOWN, ""
            found.setdefault(insert.handle, Instance(insert.node, state, insert.handle, note))
        self._unfinished = [insert for insert in inserts if not insert.done]
        return list(found.values())

    def zones(self, purchase: Purchase) -> Sequence[str]:
        held = purchase.reservation
        return [held.zone] if held else self._zones_with[purchase.instance_type]

    def start(
        self, purchase: Purchase, zone: str, launches: Sequence[InstanceLaunch]
    ) -> Iterator[str]:
        """Each instance is a call of its own, since bulkInsert would give all the same ticket."""
        reservation = self._delivered.get(purchase.reservation.id) if purchase.reservation else {}
        if reservation is None:
            raise CloudError("its reservation has not been delivered yet", certain=True)
        template = self._template()
        inserts: list[_Insert] = []
        failures: list[CloudError] = []
        try:
            for launch in launches:
                inserts.append(self._insert(purchase, zone, launch, template, reservation))
        except CloudError as failure:
            failures.append(failure)
        inserts = self._awaited(inserts)
        self._unfinished += (unfinished := [insert for insert in inserts if not insert.done])
        for insert in inserts:
            if refusal := failure_of(insert.operation):
                failures.append(refusal)
            else:
                yield insert.handle
        if failures and failures[0].short and unfinished:
            # The rest may still come up here, and would be too many beside another zone's.
            self.note_shortage(purchase.name, zone)
            raise CloudError(str(failures[0]))
        if failures:
            raise failures[0]

    def delete(self, handle: str) -> None:
        zone, _, name = handle.partition("/")
        try:
            self._api.find("instances.delete", zone=zone, instance=name)
        except CloudError as failure:
            if failure.code != "resourceNotReady":  # It is still being made, or already going.
                raise

    def _template(self) -> Json:
        if not (path := self.spec.instance_template):
            return {}
        *scope, name = path.split("/")
        place = {"project": scope[1]} if scope[:1] == ["projects"] else {}
        method = "instanceTemplates.get"
        if scope[-3:-2] == ["regions"]:
            method, place["region"] = "regionInstanceTemplates.get", scope[-2]
        try:
            return self._api.call(method, **place, instanceTemplate=name)
        except CloudError as failure:
            raise CloudError(str(failure), certain=True) from None

    def _insert(
        self, purchase: Purchase, zone: str, launch: InstanceLaunch, template: Json, held: Json
    ) -> _Insert:
        properties = template.get("properties", {})
        body = instance_body(
            self.spec, self.cluster, purchase, zone, launch, template=properties, reservation=held
        )
        operation = self._api.call(
            "instances.insert",
            zone=zone,
            body=body,
            requestId=str(uuid.uuid4()),
            sourceInstanceTemplate=template.get("selfLink"),
        )
        return _Insert(launch.node, purchase.name, zone, body["name"], operation)

    def _awaited(self, inserts: list[_Insert]) -> list[_Insert]:
        began_s = time.monotonic()
        until_s = began_s + min(WAIT_S, WAITS_S - self._waited_s)
        while not all(insert.done for insert in inserts) and time.monotonic() < until_s:
            time.sleep(POLL_S)
            try:
                inserts = [self._polled(insert) for insert in inserts]
            except CloudError:
                break
        self._waited_s += time.monotonic() - began_s
        return inserts

    def _polled(self, insert: _Insert) -> _Insert:
        if insert.done:
            return insert
        name = insert.operation["name"]
        operation = self._api.find("zoneOperations.get", zone=insert.zone, operation=name)
        return insert._replace(operation=operation or {"status": "DONE"})


def _is_ready(reservation: Json | None) -> bool:
    return reservation is not None and reservation["status"] in ("READY", "UPDATING")
