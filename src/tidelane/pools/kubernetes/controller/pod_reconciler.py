"""Keeping each workload's pods equal to what the core has decided.

It is level-triggered. Every pass starts from the records and the cache, so a failed call, a missed
watch event and a restart are all mended in the same way: by reconciling again.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import islice

from tidelane.core.queries import status_of
from tidelane.model.changes import Decision
from tidelane.model.errors import Refused
from tidelane.model.events import Cancel, Observed
from tidelane.model.hosting import Disrupted
from tidelane.model.records import Allocation, Node, Workload
from tidelane.model.reports import Status
from tidelane.model.states import LEAVING, Phase, Stage, WorkloadState
from tidelane.pools.hosting import SchedulerHandle
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.annotations import adopted_uids
from tidelane.pools.kubernetes.client.api import Api, ApiError
from tidelane.pools.kubernetes.client.objects import NAMESPACES, Pod, pods_in
from tidelane.pools.kubernetes.client.work_queue import WorkQueue
from tidelane.pools.kubernetes.controller import manifests
from tidelane.pools.kubernetes.controller.batch_jobs import leave_uncounted
from tidelane.pools.kubernetes.controller.cache import WORK_TEMPLATE, ClusterCache
from tidelane.pools.kubernetes.controller.events import PendingEvents
from tidelane.pools.kubernetes.controller.gangs import gpus_of, pods_by_node
from tidelane.pools.kubernetes.controller.node_rules import NodeRules
from tidelane.pools.kubernetes.controller.predicates import selects_node
from tidelane.pools.kubernetes.controller.virtual_machines import shut_down

WORKERS = 32
BIND_TIMEOUT_S = 5.0
"""kube-scheduler may not have seen the last pod leave yet, and tries again by itself."""
REQUEUE_S = 1.0


class PodReconciler:
    def __init__(
        self,
        api: Api,
        cache: ClusterCache,
        scheduler: SchedulerHandle,
        events: PendingEvents,
        is_held: Callable[[Allocation], bool],
        rules: NodeRules,
    ) -> None:
        self._is_held, self._rules = is_held, rules
        self._api, self._cache, self._scheduler, self._events = api, cache, scheduler, events
        self.claimed: dict[str, str] = {}
        """The workload of each user's pod that has one, by uid."""
        self._claims: dict[str, list[str]] = {}
        self._pinning: dict[str, Allocation] = {}
        """Writes on their way, which the cache does not show yet, by the pod's uid."""
        self._unbound_since_s: dict[str, float] = {}
        self._ends_for_good: dict[str, bool] = {}
        """For a virtual machine's pod, by uid: whether the machine is to stay off after it."""
        self._work_queue = WorkQueue(self._reconcile, WORKERS)
        for workload in scheduler.state.workloads.values():
            self._claim_adopted_pods(workload)
        for allocation in scheduler.state.allocations.values():
            self._work_queue.add(allocation.workload)

    async def run(self) -> None:
        await self._work_queue.run()

    def claim(self, workload: str, uids: list[str]) -> None:
        self._claims[workload] = uids
        self.claimed |= dict.fromkeys(uids, workload)
        self._work_queue.add(workload)

    def committed(self, decision: Decision) -> None:
        for change in decision.changes:
            record = change.record
            if isinstance(record, Workload):
                self._claim_adopted_pods(record)
                if record.outcome is WorkloadState.CANCELLED or record.timed_out:
                    self._note_end(record.id, for_good=True)
            elif isinstance(record, Allocation) and (
                record.node in self._cache.nodes or record.size > 1
            ):
                self._work_queue.add(record.workload)
            elif isinstance(record, Node) and (
                info := self._scheduler.state.node_infos.get(record.id)
            ):
                for waiting in (a for a in info.allocations.values() if a.stage is Stage.STARTING):
                    self._work_queue.add(waiting.workload)

    def pod_changed(self, pod: Pod) -> None:
        if not pod.gated or pod.uid not in self._cache.pods.by_uid:
            self._events.forget(pod)
        if pod.spec.node_name or pod.uid not in self._cache.pods.by_uid:
            self._unbound_since_s.pop(pod.uid, None)
        if pod.uid not in self._cache.pods.by_uid:
            self._ends_for_good.pop(pod.uid, None)
        if workload := self.claimed.get(pod.uid) or pod.workload:
            self._work_queue.add(workload)

    def node_changed(self, name: str) -> None:
        if name not in self._cache.nodes:
            for pod in self._cache.pinned[name]:
                self._work_queue.add(pod.workload)

    def _claim_adopted_pods(self, workload: Workload) -> None:
        if uids := adopted_uids(workload.owner, workload.spec.labels, self._cache.pool):
            self.claim(workload.id, uids)

    def _note_end(self, id_: str, for_good: bool) -> None:
        for uid in self._claims.get(id_, ()):
            if (pod := self._cache.pods.by_uid.get(uid)) and pod.virtual_machine:
                self._ends_for_good.setdefault(uid, for_good)

    async def _reconcile(self, id_: str) -> None:
        cache, state = self._cache, self._scheduler.state
        workload, uids = state.workloads.get(id_), self._claims.get(id_, [])
        found = {pod.uid: pod for pod in cache.of_workload[id_] if cache.is_ours(pod)}
        found |= {uid: cache.pods.by_uid[uid] for uid in uids if uid in cache.pods.by_uid}
        pods = list(found.values())
        calls: list[Awaitable[None]] = []
        calls += [self._remove(pod) for pod in pods if self._is_unwanted(pod, workload)]
        if workload and not workload.outcome:
            members = [m for m in state.members(id_) if state.nodes[m.node].pool == cache.pool]
            if uids:
                calls += self._reconcile_adopted(
                    workload, members, [found.get(uid) for uid in uids]
                )
            else:
                calls += self._reconcile_created(workload, members, pods)
        elif not any(pod.gated for pod in pods):
            for uid in self._claims.pop(id_, ()):
                del self.claimed[uid]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    def _is_unwanted(self, pod: Pod, workload: Workload | None) -> bool:
        allocation = self._scheduler.state.allocations.get(pod.allocation)
        if pod.finished:
            # Its agent has yet to read its exit code while it has an allocation.
            return self._cache.is_created(pod) and allocation is None
        if not pod.allocation:
            return workload is None or workload.outcome is not None
        return allocation is None or (
            allocation.stage in LEAVING and not self._awaits_leader(allocation)
        )

    def _awaits_leader(self, member: Allocation) -> bool:
        """A replica's first pod needs the others to finish its requests, up to their deadline."""
        if not member.member or member.stage is not Stage.STOPPING:
            return False
        state = self._scheduler.state
        gang = state.gang(member)
        return len(gang) == member.size and not state.nodes[gang[0].node].silent

    def _reconcile_created(
        self, workload: Workload, members: list[Allocation], pods: list[Pod]
    ) -> Iterable[Awaitable[None]]:
        by_allocation = {pod.allocation: pod for pod in pods}
        for member in members:
            pod = by_allocation.get(member.id)
            if member.stage in LEAVING or member.stage is Stage.NOMINATED:
                continue
            if pod and pod.disrupted:
                self._scheduler.post(Disrupted(member.id, f"its pod {pod.name} was deleted"))
            elif pod and (refusal := self._refusal(pod, workload)):
                self._fail(member, refusal)
            elif (not pod or pod.gated) and self._may_start(workload, [member]):
                yield self._start(workload, member, pod)

    def _reconcile_adopted(
        self, workload: Workload, members: list[Allocation], listed: list[Pod | None]
    ) -> Iterable[Awaitable[None]]:
        pods = [pod for pod in listed if pod]
        if workload.is_service and (len(pods) < len(listed) or any(pod.finished for pod in pods)):
            self._scheduler.post(Cancel(workload.id, "its pod has ended"))
        elif any(pod.status.phase == "Failed" and not pod.disrupted for pod in pods):
            # Its agent reports the failure once the node's other pods of the gang are gone.
            yield from (self._remove(pod) for pod in pods if not pod.finished)
        elif cause := self._why_ended(workload, members, listed):
            self._note_end(workload.id, for_good=False)
            self._scheduler.post(Cancel(workload.id, cause))
        elif len(pods) == len(listed) and (gated := [pod for pod in pods if pod.gated]):
            for pod in gated:
                self._events.waits(pod, partial(self._reason, workload.id))
            placed = len(members) == workload.spec.nodes.min and self._may_start(workload, members)
            if placed and self._rules.permit(workload, pods, members):
                for member, group in zip(members, pods_by_node(pods, len(members)), strict=True):
                    yield from self._pin_all(member, group)

    def _why_ended(
        self, workload: Workload, members: list[Allocation], listed: list[Pod | None]
    ) -> str:
        """A user's pod runs once. Its controller makes the next, which is a new workload."""
        leaving = next((member.cause for member in members if member.stage in LEAVING), "")
        running = members and all(member.stage is not Stage.STARTING for member in members)
        has_run = workload.attempt or workload.is_service
        for pod in listed:
            if pod is None:
                # If it ran, its agent knows whether it had finished first.
                if leaving or not running or members[0].stage is Stage.NOMINATED:
                    return leaving or "its pod was deleted"
            elif pod.disrupted:
                return leaving or f"its pod {pod.name} was deleted"
            elif refusal := self._refusal(pod, workload):
                return refusal
            elif pod.allocation and has_run and not self._is_booked(pod.allocation):
                return workload.note or "its node is gone"
        return ""

    def _is_booked(self, allocation: str) -> bool:
        return allocation in self._scheduler.state.allocations

    def _reason(self, id_: str) -> str:
        state = self._scheduler.state
        reason = status_of(state, state.workloads[id_])[1] if id_ in state.workloads else ""
        return reason and reason + self._rules.explanation(id_)

    def _refusal(self, pod: Pod, workload: Workload) -> str:
        """Why a pod cannot be bound, once that has lasted."""
        if not pod.unschedulable:
            return ""
        since_s = self._unbound_since_s.setdefault(pod.uid, time.monotonic())
        if (left_s := since_s + BIND_TIMEOUT_S - time.monotonic()) > 0:
            self._work_queue.add_after(workload.id, left_s)
            return ""
        self._rules.refused(workload, pod)
        return f"Kubernetes would not bind its pod: {pod.unschedulable}"

    def _may_start(self, workload: Workload, members: list[Allocation]) -> bool:
        if any(member.stage is not Stage.STARTING for member in members):
            return False
        clear = all(self._is_held(m) and self._is_clear(m) for m in members)
        if not clear:
            self._work_queue.add_after(workload.id, REQUEUE_S)
        return clear

    def _is_clear(self, member: Allocation) -> bool:
        """Whether no pod is left on its devices that the core has already written off.

        An agent sees only pods that are bound, so one that was stopped on its way there can
        outlive its allocation.
        """
        names = set(self._names(member))
        return member.node in self._cache.offered and not (
            any(
                pod.devices & names and not self._is_booked(pod.allocation)
                for pod in self._cache.occupants(member.node)
            )
            or any(
                other.node == member.node and not self._is_booked(other.id)
                for other in self._pinning.values()
            )
        )

    def _names(self, member: Allocation) -> list[str]:
        """A container numbers its devices from 0, so only UUIDs mean the same inside and out."""
        devices = self._scheduler.state.nodes[member.node].hardware.devices
        return [devices[i].kubelet_id or devices[i].uuid or str(i) for i in member.devices]

    def _pin_all(self, member: Allocation, group: list[Pod]) -> Iterable[Awaitable[None]]:
        names = iter(self._names(member))
        shares = {pod.uid: list(islice(names, gpus_of(pod))) for pod in group}
        return (self._pin(pod, member, shares[pod.uid]) for pod in group if pod.gated)

    async def _pin(self, pod: Pod, member: Allocation, names: list[str]) -> None:
        cache = self._cache
        if not self._is_booked(member.id):
            return
        patch = manifests.pin(pod, member, cache.nodes[member.node], names, cache.tolerations)
        if member.devices and not names and not selects_node(pod, cache.nodes[member.node]):
            del patch["spec"]["affinity"]  # A launcher that must run elsewhere.
        if label_keys.CONTROL in pod.metadata.annotations:
            emulated = self._scheduler.state.nodes[member.node].hardware.emulated
            patch["metadata"]["annotations"] |= {
                label_keys.GRANT_MIB: str(self._scheduler.launch(member).gpu_memory_mib),
                label_keys.EMULATED: "1" if emulated else "",
            }
        self._pinning[pod.uid] = member
        try:
            cache.pods.note(await self._api.call("PATCH", pod.path, patch))
        except ApiError as error:
            self._events.waits(pod, partial("Kubernetes refuses to place it: {}".format, error))
            raise
        finally:
            del self._pinning[pod.uid]

    async def _start(self, workload: Workload, member: Allocation, pod: Pod | None) -> None:
        cache, names = self._cache, self._names(member)
        launch, spec = self._scheduler.launch(member), workload.spec
        gang = self._scheduler.state.gang(member)
        try:
            if pod is None:
                node, template = cache.nodes[member.node], cache.templates[WORK_TEMPLATE]
                manifest = manifests.pod_for(launch, spec, member.id, gang, node, template)
                pod = cache.pods.note(
                    await self._api.call("POST", pods_in(cache.namespace), manifest)
                )
            if spec.secrets:
                await self._store(manifests.secret_for(launch, spec, pod))
            await self._pin(pod, member, names)
        except Refused as refusal:
            self._fail(member, str(refusal))
        except ApiError as error:
            if error.retryable:
                raise
            self._fail(member, f"Kubernetes refused its pod: {error}")

    async def _store(self, secret: object) -> None:
        try:
            await self._api.call("POST", f"{NAMESPACES}/{self._cache.namespace}/secrets", secret)
        except ApiError as error:
            if error.status != 409:
                raise

    def _fail(self, member: Allocation, fault: str) -> None:
        status = Status(member.id, Phase.EXITED, launched=False, fault=fault)
        self._scheduler.post(Observed(member.node, (status,)))

    async def _remove(self, pod: Pod) -> None:
        cache = self._cache
        if pod.spec.node_name and cache.node_of(pod) not in cache.nodes:
            await self._api.delete(pod.path, pod.uid, at_once=True)  # No kubelet will confirm it.
        elif pod.finished:
            await self._api.delete(pod.path, pod.uid)
        elif not (pod.terminating or await self._has_ended_unseen(pod)):
            state = self._scheduler.state
            allocation = state.allocations.get(pod.allocation)
            workload = state.workloads.get(self.claimed.get(pod.uid, ""))
            if not (workload and workload.timed_out):
                await leave_uncounted(self._api, pod)
            for_good = self._ends_for_good.get(pod.uid, False)
            if not await shut_down(self._api, pod, for_good):
                await self._api.evict(pod.path, pod.uid)
            if cause := (allocation and allocation.cause) or (workload and workload.note):
                await self._events.record(pod, "Evicted", cause)

    async def _has_ended_unseen(self, pod: Pod) -> bool:
        """An agent may tell of its end before the watch does, and eviction would take its logs."""
        if not pod.spec.node_name or self._is_booked(pod.allocation):
            return False
        try:
            return self._cache.pods.note(await self._api.call("GET", pod.path)).finished
        except ApiError as error:
            if error.status != 404:
                raise
            return True
