"""Holder pods. They ask Kubernetes for the GPUs that Tidelane uses, so no other pod gets them."""

from copy import deepcopy

from tidelane.model.fleet import Instance, InstanceState, Machine, MachineStage
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.objects import Json, pods_in
from tidelane.pools.kubernetes.controller.cache import HOLDER_TEMPLATE, ClusterCache
from tidelane.pools.kubernetes.pod_patches import affinity_for


def holder_manifest(cache: ClusterCache, gpus: int) -> Json:
    pod = deepcopy(cache.templates[HOLDER_TEMPLATE].template)
    pod["metadata"] = {"labels": {}, "annotations": {}, **pod.get("metadata", {})}
    resources = pod["spec"]["containers"][0].setdefault("resources", {})
    resources.setdefault("limits", {})[label_keys.GPU] = str(gpus)
    return pod


async def create_holder(api: Api, cache: ClusterCache, name: str, gpus: int) -> None:
    node, pod = cache.nodes[name], holder_manifest(cache, gpus)
    metadata, spec = pod["metadata"], pod["spec"]
    metadata["generateName"] = f"holder-{node.name[:40]}-"
    metadata["labels"][label_keys.HOLDER] = cache.pool
    metadata["annotations"][label_keys.NODE] = name
    # `kubectl drain` and the GPU Operator refuse to evict a pod that has no controller.
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
    metadata["ownerReferences"] = [{**owner, "controller": True}]
    spec["affinity"] = affinity_for(node.name, {})
    cache.pods.note(await api.call("POST", pods_in(cache.namespace), pod))


def outside_pool(cache: ClusterCache, name: str) -> Instance | None:
    if name not in cache.nodes:
        return Instance(name, InstanceState.GONE, note="deleted from Kubernetes")
    ending = cache.holders[name] or cache.occupants(name)
    return Instance(name, InstanceState.ENDING, note="taken out of its pool") if ending else None


class NodeHolders:
    """Borrowing whole nodes, each by one holder, where nothing tells which GPU a pod was given."""

    def __init__(self, api: Api, cache: ClusterCache) -> None:
        self._api, self._cache = api, cache

    async def create(self, name: str) -> None:
        await create_holder(self._api, self._cache, name, self._cache.nodes[name].gpus)

    async def release(self, name: str) -> None:
        """Not while a pod still uses its GPUs, as one that a disruption budget protects may."""
        gone = name not in self._cache.nodes
        if gone or not self._cache.occupants(name):
            for holder in self._cache.holders[name]:
                await self._api.delete(holder.path, holder.uid, at_once=gone)

    async def reconcile(self, name: str, machine: Machine | None) -> None:
        """Replace a holder that was deleted or has failed, before another pod takes its place."""
        if name not in self._cache.nodes:
            await self.release(name)
            return
        holders = [holder for holder in self._cache.holders[name] if not holder.terminating]
        good = sorted((h for h in holders if not h.finished), key=lambda h: not h.spec.node_name)
        needed = machine and machine.held and machine.stage is not MachineStage.RETURNING
        if needed and not good and not self._obstacle(name):
            await self.create(name)
        for holder in holders:
            if holder not in good[:1]:
                await self._api.delete(holder.path, holder.uid)

    def instance(self, name: str, machine: Machine | None) -> Instance | None:
        cache, holders = self._cache, self._cache.holders[name]
        if name not in cache.offered:
            return outside_pool(cache, name)
        if cache.is_held(name):
            return Instance(name, InstanceState.HELD)
        wanted = machine and machine.stage is not MachineStage.RETURNING
        if not (holders or cache.occupants(name) or (machine and wanted and machine.held)):
            return None
        if (obstacle := self._obstacle(name)) or not wanted:
            return Instance(name, InstanceState.ENDING, note=obstacle)
        return Instance(
            name, InstanceState.PENDING, note=holders[0].unschedulable if holders else ""
        )

    def _obstacle(self, name: str) -> str:
        if foreign_gpu_pod := self._cache.foreign_gpu_pod(name):
            return f"given to the pod {foreign_gpu_pod.metadata.namespace}/{foreign_gpu_pod.name}"
        return self._cache.why_closed(self._cache.nodes[name])
