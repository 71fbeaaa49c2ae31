"""Making a cluster autoscaler add nodes.

An autoscaler acts on pods that fit nowhere, and does not look at gated ones. So the pool offers the
core nodes that do not exist yet, and for each that the core asks for it starts a placeholder pod
that needs such a node. Once the node has joined, the placeholder goes, and the node is borrowed.
"""

import zlib
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from tidelane.model.fleet import Instance, InstanceState, Machine, MachineStage, Offer
from tidelane.model.specs.pool_kubernetes import KubernetesPoolSpec
from tidelane.pools.hosting import SchedulerHandle
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.objects import pods_in
from tidelane.pools.kubernetes.controller.cache import ClusterCache
from tidelane.pools.kubernetes.controller.holders import holder_manifest
from tidelane.pools.kubernetes.controller.node_capacity import MODEL_LABELS, hardware_of
from tidelane.pools.provider import Declined

KIND_LABELS = ("node.kubernetes.io/instance-type", "topology.kubernetes.io/zone")
"""Autoscalers know these of a node before it exists."""


class Placeholders:
    def __init__(
        self, api: Api, cache: ClusterCache, scheduler: SchedulerHandle, spec: KubernetesPoolSpec
    ) -> None:
        self._api, self._cache, self._scheduler, self._spec = api, cache, scheduler, spec
        self._kinds: dict[str, tuple[dict[str, str], int]] = {}
        """The node selector and the GPUs of each offer."""

    def offers(self) -> list[Offer]:
        """One like each kind of node that the pool has, and the one that its spec describes."""
        if not self._spec.autoscale:
            return []
        offers: dict[str, Offer] = {}
        for _, node in sorted(self._cache.offered.items()):
            labels = node.metadata.labels
            selector = {key: labels[key] for key in KIND_LABELS if key in labels}
            kind = selector, node.gpus, [labels.get(key) for key in MODEL_LABELS]
            name = f"new-{zlib.crc32(msgspec.msgpack.encode(kind)):08x}"
            if name not in offers and (hardware := hardware_of(node, ())).devices:
                own = tuple(sorted((dict(hardware.labels) | self._spec.labels).items()))
                offers[name] = Offer(name, replace(hardware, labels=own))
                self._kinds[name] = selector, node.gpus
        if self._spec.gpu:
            offers["new"], self._kinds["new"] = Offer("new"), ({}, self._spec.gpu.count)
        return list(offers.values())

    async def create(self, machine: Machine) -> None:
        cache = self._cache
        if machine.offer not in self._kinds:
            raise Declined("the pool has no such kind of node any more")
        selector, gpus = self._kinds[machine.offer]
        pod = holder_manifest(cache, gpus)
        pod["metadata"]["generateName"] = "placeholder-"
        pod["metadata"]["labels"][label_keys.PLACEHOLDER] = cache.pool
        pod["metadata"]["annotations"][label_keys.NODE] = machine.id
        pod["spec"]["nodeSelector"] = {**selector, label_keys.POOL: cache.pool}
        cache.pods.note(await self._api.call("POST", pods_in(cache.namespace), pod))

    async def reconcile(self, machines: Mapping[str, Machine]) -> list[Instance]:
        """Those of a gang stay until all have their nodes, so that none of these is lost again."""
        placeholders = self._cache.placeholders
        coming = {m.request for m in machines.values() if self._is_coming(m)}
        instances = []
        for name in sorted(placeholders.groups):
            machine, pods = machines.get(name), placeholders[name]
            returning = not machine or machine.stage is MachineStage.RETURNING
            if returning or (machine and machine.request not in coming):
                await self._delete(name)
            note = "waiting for the cluster autoscaler" if pods else ""
            instances.append(Instance(name, InstanceState.PENDING, note=note))
        return instances + [
            Instance(name, InstanceState.GONE, note="a placeholder, and has done its work")
            for name, machine in machines.items()
            if machine.seen and not placeholders[name]
        ]

    def _is_coming(self, machine: Machine) -> bool:
        pods, joined = self._cache.placeholders[machine.id], self._scheduler.state.nodes
        return any(self._cache.node_of(pod) not in joined for pod in pods)

    async def _delete(self, name: str) -> None:
        for pod in self._cache.placeholders[name]:
            if not pod.terminating:
                await self._api.delete(pod.path, pod.uid)
