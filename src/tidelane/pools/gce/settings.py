"""A pool's fields as the body of instances.insert."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from tidelane.agent.spot_notices import GCE_PREEMPTION_NS
from tidelane.model.specs.pool_gce import GcePoolSpec
from tidelane.model.units import GIB, SECOND
from tidelane.pools.cloud.client import InstanceLaunch
from tidelane.pools.cloud.offers import SPOT, Purchase
from tidelane.pools.gce.api import Json
from tidelane.pools.gce.inventory import CLUSTER_LABEL, NODE_KEY, POOL_LABEL, last_part

_ALL_APIS = "https://www.googleapis.com/auth/cloud-platform"


def own_labels(spec: GcePoolSpec, cluster: str) -> dict[str, str]:
    given = {CLUSTER_LABEL: cluster, POOL_LABEL: spec.name}
    return {
        key: text if re.fullmatch(r"[a-z0-9_-]{1,63}", text) else _name_like(text)
        for key, text in given.items()
    }


def instance_body(
    spec: GcePoolSpec,
    cluster: str,
    purchase: Purchase,
    zone: str,
    launch: InstanceLaunch,
    *,
    template: Json,
    reservation: Json,
) -> dict[str, Any]:
    """A list in the body replaces the template's, so the template's entries are repeated."""
    labels = {**spec.tags, **own_labels(spec, cluster)}
    metadata = {
        item["key"]: item.get("value", "") for item in template.get("metadata", {}).get("items", ())
    }
    metadata |= {NODE_KEY: launch.node, "startup-script": launch.boot_script}
    metadata.pop("startup-script-url", None)
    policies = list(reservation.get("resourcePolicies", {}).values())
    if spec.placement_policy:
        policies = [_in_region(spec, "resourcePolicies", spec.placement_policy)]
    body = {
        "name": _name_like(launch.node, cluster, zone),
        "machineType": f"zones/{zone}/machineTypes/{purchase.instance_type}",
        "labels": labels,
        "metadata": {"items": [{"key": key, "value": value} for key, value in metadata.items()]},
        "scheduling": _scheduling(purchase, reservation),
        "reservationAffinity": reservation and _affinity(reservation),
        "resourcePolicies": policies,
        "disks": list(_disks(spec, zone, labels, template)),
        "networkInterfaces": list(_interfaces(spec, template)),
        "tags": spec.network_tags and {"items": list(spec.network_tags)},
        "serviceAccounts": spec.service_account
        and [{"email": spec.service_account, "scopes": [_ALL_APIS]}],
    }
    return {name: value for name, value in body.items() if value}


def _name_like(text: str, *scope: str) -> str:
    """As much of the text as Compute Engine takes in a name, and a hash that keeps it apart."""
    digest = hashlib.sha256(repr((text, scope)).encode()).hexdigest()[:8]
    plain = re.sub(r"[^a-z0-9]+", "-", text.lower())
    return f"{(plain if plain[0].isalpha() else f'n{plain}')[:54]}-{digest}"


def _in_region(spec: GcePoolSpec, collection: str, name: str) -> str:
    return name if "/" in name else f"regions/{spec.region}/{collection}/{name}"


def _scheduling(purchase: Purchase, reservation: Json) -> Json:
    # An instance with GPUs cannot migrate, and one that restarts has lost its work.
    scheduling = {"onHostMaintenance": "TERMINATE", "automaticRestart": False}
    deleted = {**scheduling, "instanceTerminationAction": "DELETE"}
    if purchase.market == SPOT:
        # By default its system shuts down with the notice, and takes the jobs with it.
        notice = {"seconds": str(GCE_PREEMPTION_NS // SECOND)}
        return {**deleted, "provisioningModel": "SPOT", "preemptionNoticeDuration": notice}
    if reservation.get("deploymentType") == "DENSE":
        return {**deleted, "provisioningModel": "RESERVATION_BOUND"}
    return {**scheduling, "provisioningModel": "STANDARD"}


def _affinity(reservation: Json) -> Json:
    if not reservation.get("specificReservationRequired"):
        return {"consumeReservationType": "ANY_RESERVATION"}
    project = reservation["selfLink"].partition("/projects/")[2].partition("/")[0]
    return {
        "consumeReservationType": "SPECIFIC_RESERVATION",
        "key": "compute.googleapis.com/reservation-name",
        "values": [f"projects/{project}/reservations/{reservation['name']}"],
    }


def _disks(spec: GcePoolSpec, zone: str, labels: Json, template: Json) -> Iterator[Json]:
    """A template has bare names where an instance needs paths."""
    given = {
        "sourceImage": spec.image,
        "diskSizeGb": spec.disk and str(-(-spec.disk // GIB)),
        "diskType": spec.disk_type,
    }
    disks: list[Json] = template.get("disks") or [{"boot": True}]
    for disk in map(dict, disks):
        params = dict(disk.get("initializeParams", {}))
        if disk.get("boot"):
            params |= {name: value for name, value in given.items() if value}
            params.pop("diskName", None)
        # With a diskName, a disk that is there already would be attached, and deleted.
        if disk.get("boot") or (params and "diskName" not in params):
            disk["autoDelete"] = True
            if disk.get("type") != "SCRATCH":
                params["labels"] = {**params.get("labels", {}), **labels}
        if (source := disk.get("source")) and "/" not in source:
            disk["source"] = f"zones/{zone}/disks/{source}"
        if kind := params.get("diskType"):
            params["diskType"] = f"zones/{zone}/diskTypes/{last_part(kind)}"
        if policies := params.get("resourcePolicies"):
            params["resourcePolicies"] = [_in_region(spec, "resourcePolicies", p) for p in policies]
        yield {**disk, "initializeParams": params} if params else disk


def _interfaces(spec: GcePoolSpec, template: Json) -> Iterator[Json]:
    first, *others = template.get("networkInterfaces") or [{"network": "global/networks/default"}]
    if spec.subnet:
        first = {name: value for name, value in first.items() if name != "network"}
        first["subnetwork"] = _in_region(spec, "subnetworks", spec.subnet)
    if spec.public_ip:
        first = {**first, "accessConfigs": [{"type": "ONE_TO_ONE_NAT"}]}
    more = [("GVNIC", name) for name in spec.gvnic_subnets]
    more += [("MRDMA", name) for name in spec.rdma_subnets]
    yield {**first, "nicType": "GVNIC"} if spec.gvnic or more else first
    yield from () if more else others
    for kind, name in more:
        yield {"subnetwork": _in_region(spec, "subnetworks", name), "nicType": kind}
