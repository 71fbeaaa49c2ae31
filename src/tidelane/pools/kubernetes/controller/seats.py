"""Starting the replacements of inference pods while every server is down.

The server notes on a node's holder where each serving pod sits. A pod that takes the seat of the
one that it replaces needs no decision: the GPUs, their memory and the quota were that pod's.
"""

from typing import NamedTuple

import msgspec

from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.api import Api, ApiError
from tidelane.pools.kubernetes.client.objects import Pod
from tidelane.pools.kubernetes.client.work_queue import WorkQueue
from tidelane.pools.kubernetes.controller import manifests
from tidelane.pools.kubernetes.controller.adoption import serves
from tidelane.pools.kubernetes.controller.cache import ClusterCache

WORKERS = 4
SEATS = label_keys.PREFIX + "seats"
"""On a holder, the seats of its node."""
SEAT = label_keys.PREFIX + "seat"
"""On a pod that was ungated, the seat that it took."""
UNGATED = "ungated"
"""Such a pod's allocation and workload. No server knows them, so the next one replaces the pod."""


class Seat(msgspec.Struct, frozen=True):
    pod: str
    """The uid of the pod for which it was chosen."""
    fits: str
    devices: str


class SeatNotes:
    def __init__(self, api: Api, cache: ClusterCache) -> None:
        self._api, self._cache = api, cache
        self._work_queue = WorkQueue(self._reconcile, WORKERS)

    async def run(self) -> None:
        await self._work_queue.run()

    def pod_changed(self, pod: Pod) -> None:
        if node := pod.metadata.annotations.get(label_keys.NODE):
            self._work_queue.add(node)

    async def _reconcile(self, node: str) -> None:
        cache = self._cache
        seats = [
            Seat(pod.uid, fits, pod.metadata.annotations.get(label_keys.DEVICES, ""))
            for pod in sorted(cache.occupants(node), key=lambda pod: pod.uid)
            if (fits := _fits(pod))
        ]
        text = msgspec.json.encode(seats).decode() if seats else None
        for place, holder in enumerate(_live_holders(cache, node)):
            if holder.metadata.annotations.get(SEATS) != (wanted := None if place else text):
                patch = {"metadata": {"annotations": {SEATS: wanted}}}
                cache.pods.note(await self._api.call("PATCH", holder.path, patch))


class Outcome(NamedTuple):
    pod: Pod
    node: str = ""
    obstacle: str = ""


async def ungate(api: Api, pool: str, namespace: str, prefix: str) -> list[Outcome]:
    """Seat each serving pod that waits behind the gate, oldest first."""
    cache = ClusterCache(api, pool, namespace, prefix)
    for informer in cache.informers:
        await informer.relist()
    free, outcomes = _free_seats(cache), []
    waiting = (p for p in cache.pods.by_uid.values() if p.gated and cache.is_ours(p) and _fits(p))
    for pod in sorted(waiting, key=lambda pod: pod.metadata.creation_timestamp or ""):
        seat = next((seat for seat in free if seat.fits == _fits(pod)), None)
        if len(pod.spec.scheduling_gates) > 1:
            outcomes.append(Outcome(pod, obstacle="it also waits behind another's gate"))
        elif label_keys.CONTROL in pod.metadata.annotations:
            outcomes.append(Outcome(pod, obstacle="its offload needs orders from a server"))
        elif seat is None:
            outcomes.append(Outcome(pod, obstacle="no pod like it has left its GPUs"))
        else:
            outcomes.append(await _seat(api, cache, pod, seat, free.pop(seat)))
    return outcomes


async def _seat(api: Api, cache: ClusterCache, pod: Pod, seat: Seat, node: str) -> Outcome:
    place = manifests.Place(UNGATED, UNGATED, node)
    devices = seat.devices.split(",")
    patch = manifests.pin(pod, place, cache.nodes[node], devices, cache.tolerations)
    patch["metadata"]["annotations"][SEAT] = seat.pod
    patch["metadata"]["resourceVersion"] = pod.metadata.resource_version
    try:
        await api.call("PATCH", pod.path, patch)
    except ApiError as error:
        return Outcome(pod, obstacle=str(error))
    return Outcome(pod, node)


def _free_seats(cache: ClusterCache) -> dict[Seat, str]:
    """Each with its node."""
    live = [pod for pod in cache.pods.by_uid.values() if not pod.finished]
    taken = {uid for pod in live for uid in (pod.uid, pod.metadata.annotations.get(SEAT))}
    return {
        seat: name
        for name, node in cache.offered.items()
        if not cache.why_closed(node)
        for holder in _live_holders(cache, name)
        for seat in msgspec.json.decode(
            holder.metadata.annotations.get(SEATS, "[]"), type=list[Seat]
        )
        if seat.pod not in taken
    }


def _live_holders(cache: ClusterCache, node: str) -> list[Pod]:
    """Oldest first, since spare ones come and go."""
    live = (
        h for h in cache.holders[node] if h.spec.node_name and not (h.terminating or h.finished)
    )
    return sorted(live, key=lambda holder: (holder.metadata.creation_timestamp, holder.name))


def _fits(pod: Pod) -> str:
    """The same for serving pods that can take each other's place, and empty for all others."""
    metadata = pod.metadata
    if not (metadata.owner_references and serves(pod)):
        return ""
    owner = metadata.owner_references[0]
    own = pod.name if owner.kind == "StatefulSet" else ""  # Its volumes may tie it to a node.
    return f"{owner.uid}/{metadata.labels.get('controller-revision-hash', '')}/{own}"
