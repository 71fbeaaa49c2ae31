"""Borrowing single GPUs: each that has work is kept from other pods by a holder of its own.

A pod cannot ask the kubelet for a certain GPU. So when work is placed on one that is not held,
all the node's free GPUs get holders. Its agent tells which got which, and the spare ones go again.
"""

import asyncio
import time
from collections.abc import Sequence

from tidelane.model.changes import Decision
from tidelane.model.fleet import Instance, InstanceState, Machine, MachineStage
from tidelane.model.hardware import Device
from tidelane.model.hosting import Disrupted
from tidelane.model.records import Allocation, Node
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.states import LEAVING, Stage
from tidelane.model.units import SECOND
from tidelane.pools.hosting import SchedulerHandle
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.objects import Pod
from tidelane.pools.kubernetes.client.work_queue import WorkQueue
from tidelane.pools.kubernetes.controller.cache import ClusterCache
from tidelane.pools.kubernetes.controller.holders import create_holder, outside_pool

WORKERS = 16
SPARE_S = 5.0
"""A holder that never had work stays this long, since pods tend to come several at a time."""


class GpuHolders:
    def __init__(
        self, api: Api, cache: ClusterCache, scheduler: SchedulerHandle, spec: PoolSpec
    ) -> None:
        self._api, self._cache, self._scheduler, self._spec = api, cache, scheduler, spec
        self._kept_until_s: dict[str, dict[str, float | None]] = {}
        """By node and holder; None while the holder has work."""
        self._dismissed: set[str] = set()
        """Holders that are being deleted, which the cache may not show yet."""
        self._work_queue = WorkQueue(self._reconcile, WORKERS)

    async def run(self) -> None:
        await self._work_queue.run()

    def changed(self, name: str) -> None:
        if self._cache.borrows_single_gpus and (
            name in self._cache.offered or name in self._kept_until_s or self._cache.holders[name]
        ):
            self._work_queue.add(name)

    def committed(self, decision: Decision) -> None:
        for record in (change.record for change in decision.changes):
            if isinstance(record, Allocation):
                self.changed(record.node)
            elif isinstance(record, Node | Machine):
                self.changed(record.id)

    def pod_changed(self, pod: Pod) -> None:
        if pod.uid not in self._cache.pods.by_uid:
            self._dismissed.discard(pod.uid)
        if pod.allocation and pod.spec.node_name:
            self.changed(self._cache.node_of(pod))
        elif pod.uid in self._cache.rivals:
            for name in self._cache.holders.groups:
                self.changed(name)

    def holds(self, member: Allocation) -> bool:
        devices, live = self._devices(member.node), self._live(member.node)
        return all(_is_held(devices[index], live) for index in member.devices)

    def instance(self, name: str, machine: Machine | None) -> Instance | None:
        """Having a node only lets work be placed there, so it takes no holder and no time."""
        cache = self._cache
        if name not in cache.offered:
            return outside_pool(cache, name)
        if machine and machine.stage is not MachineStage.RETURNING:
            return Instance(name, InstanceState.HELD)
        ending = cache.holders[name] or cache.occupants(name)
        return Instance(name, InstanceState.ENDING) if ending else None

    async def _reconcile(self, name: str) -> None:
        cache, devices, live = self._cache, self._devices(name), self._live(name)
        gone, lacking = name not in cache.nodes, 0
        used, standing = self._used(name, devices), self._stands_ready(name)
        wanted = [d for d in (devices if standing else used) if not d.withheld]
        self._evict_dispossessed(name, devices, live)
        if gone:
            self._dismissed |= {holder.uid for holder in live.values()}
        elif all(_is_held(device, live) for device in wanted):
            self._dismiss_spares(name, live, {h for device in wanted for h in device.holders})
        elif name in cache.offered:
            others = (*live.values(), *cache.foreign_pods[name])
            lacking = cache.nodes[name].gpus - sum(pod.gpus for pod in others)
        calls = [create_holder(self._api, cache, name, 1) for _ in range(lacking)]
        calls += [
            self._api.delete(holder.path, holder.uid, at_once=gone)
            for holder in cache.holders[name]
            if (holder.uid in self._dismissed or holder.finished or gone)
            if gone or not holder.terminating
        ]
        if gone or not live:
            self._kept_until_s.pop(name, None)
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    def _dismiss_spares(self, name: str, live: dict[str, Pod], needed: set[str]) -> None:
        now_s, idle_s = time.monotonic(), self._spec.idle_timeout / SECOND
        before, after = self._kept_until_s.get(name, {}), dict[str, float | None]()
        labels = self._cache.nodes[name].metadata.labels.items()
        awaited = any(
            pod.spec.node_selector.items() <= labels for pod in self._cache.rivals.values()
        )
        for holder in live:
            until_s = before.get(holder, now_s + min(SPARE_S, idle_s))
            until_s = now_s + idle_s if until_s is None else until_s
            if holder in needed:
                after[holder] = None
            elif until_s > now_s and self._machine(name) and not awaited:
                after[holder] = until_s
            else:
                self._dismissed.add(live[holder].uid)
        self._kept_until_s[name] = after
        if next_s := min(filter(None, after.values()), default=None):
            self._work_queue.add_after(name, next_s - now_s)

    def _evict_dispossessed(
        self, name: str, devices: Sequence[Device], live: dict[str, Pod]
    ) -> None:
        """Work leaves a GPU that another pod got, or whose holder was evicted for maintenance."""
        work = [each for each in self._allocations(name) if each.stage not in LEAVING]
        node = self._cache.nodes.get(name)
        held = sum(holder.gpus for holder in live.values() if holder.spec.node_name)
        booked = len({i for each in work for i in each.devices if not devices[i].passthrough})
        drained = node and node.spec.unschedulable and held < booked
        for allocation in work:
            for index in allocation.devices:
                device, cause = devices[index], ""
                # A GPU also drops out of the offer while the platform's plug-in restarts.
                if device.withheld and (device.kubelet_id or allocation.stage is Stage.STARTING):
                    cause = f"its GPU {index} was {device.withheld}"
                elif drained and not _is_held(device, live):
                    cause = f"its node {name} is being drained"
                if cause:
                    self._scheduler.post(Disrupted(allocation.id, cause))
                    break

    def _used(self, name: str, devices: Sequence[Device]) -> list[Device]:
        """A pod can outlast its allocation, as one that a disruption budget protects does."""
        booked = {index for each in self._allocations(name) for index in each.devices}
        named = {device for pod in self._cache.occupants(name) for device in pod.devices}
        return [
            device
            for index, device in enumerate(devices)
            if index in booked or named & {device.kubelet_id, device.uuid, str(index)}
        ]

    def _stands_ready(self, name: str) -> bool:
        """Whether the pool's minimum or its reserve keeps the node, with all its free GPUs."""
        if not (machine := self._machine(name)):
            return False
        if self._spec.reserve and machine.surplus_since_ns is None and not self._allocations(name):
            return True
        if not (minimum := self._spec.nodes.min):
            return False
        machines = self._scheduler.state.pools.machines_of(self._spec.name)
        return name in sorted(m.id for m in machines if m.stage is MachineStage.JOINED)[:minimum]

    def _machine(self, name: str) -> Machine | None:
        machine = self._scheduler.state.pools.machines.get(name)
        return machine if machine and machine.stage is MachineStage.JOINED else None

    def _allocations(self, name: str) -> list[Allocation]:
        info = self._scheduler.state.node_infos.get(name)
        return list(info.allocations.values()) if info and info.node.pool == self._spec.name else []

    def _devices(self, name: str) -> Sequence[Device]:
        node = self._scheduler.state.nodes.get(name)
        return node.hardware.devices if node else ()

    def _live(self, name: str) -> dict[str, Pod]:
        return {
            holder.name: holder
            for holder in self._cache.holders[name]
            if not (holder.terminating or holder.finished or holder.uid in self._dismissed)
        }


def _is_held(device: Device, live: dict[str, Pod]) -> bool:
    """A virtual machine asks Kubernetes for its own GPUs, so those need no holder."""
    return device.passthrough or (bool(device.holders) and live.keys() >= set(device.holders))
