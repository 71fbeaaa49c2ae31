"""Gated pods become workloads: each alone, or a gang once all its pods are there."""

import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from tidelane.model.changes import Decision
from tidelane.model.errors import Forbidden, Problem, Refused
from tidelane.model.records import Declaration
from tidelane.model.specs.governance import PolicySpec
from tidelane.pools.hosting import SchedulerHandle
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.annotations import PodGang
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.objects import Json, Pod
from tidelane.pools.kubernetes.client.work_queue import WorkQueue
from tidelane.pools.kubernetes.controller.adoption import difference_among, identity_of, spec_for
from tidelane.pools.kubernetes.controller.batch_jobs import Places
from tidelane.pools.kubernetes.controller.cache import ClusterCache
from tidelane.pools.kubernetes.controller.events import PendingEvents
from tidelane.pools.kubernetes.controller.gangs import controller_of, gang_of
from tidelane.pools.kubernetes.controller.node_rules import NodeRules
from tidelane.pools.kubernetes.controller.pod_reconciler import PodReconciler

WORKERS = 256
"""These wait for the server's next commit, and share it."""
REQUEUE_S = 60.0
INFERRED_GANG_WAIT_S = 30.0
"""Some controllers make a gang's other pods only once the first is Ready."""
NOT_ONLINE = (
    "It serves, but its namespace is not granted the online tier, so work that outranks it may "
    'evict it. Ask an admin to apply "type: grant" with "to: [{}]" and "online: true".'
)
NOT_INTERCEPTED = (
    "the agents may not see pods' requests. Ask an admin to set agent.interceptPorts=true in the "
    "chart, or remove it."
)


class FormingGang(NamedTuple):
    namespace: str
    name: str
    """Of the gang, or else the pod's uid."""


class GatedPods:
    def __init__(
        self,
        api: Api,
        cache: ClusterCache,
        scheduler: SchedulerHandle,
        reconciler: PodReconciler,
        events: PendingEvents,
        rules: NodeRules,
    ) -> None:
        self._rules = rules
        self._api, self._cache, self._scheduler = api, cache, scheduler
        self._reconciler, self._events = reconciler, events
        self._forming: dict[FormingGang, set[str]] = defaultdict(set)
        self._members: dict[FormingGang, set[str]] = defaultdict(set)
        """All the pods of each gang, those that run or have ended too."""
        self._last_joined_s: dict[FormingGang, float] = {}
        self._refused: set[FormingGang] = set()
        self._places = Places()
        self._work_queue = WorkQueue(self._submit_when_complete, WORKERS)

    async def run(self) -> None:
        await self._work_queue.run()

    def pod_changed(self, pod: Pod) -> None:
        gang = None
        with suppress(Refused):  # It is told when its turn comes.
            gang = gang_of(pod) if label_keys.QUEUE in pod.metadata.labels else None
        forming = FormingGang(pod.metadata.namespace, gang.name if gang else pod.uid)
        if gang:
            members = self._members[forming]
            if pod.uid not in self._cache.pods.by_uid:
                members.discard(pod.uid)
            elif pod.uid not in members:
                members.add(pod.uid)
                self._last_joined_s[forming] = time.monotonic()
            if not members:
                del self._members[forming]
                self._last_joined_s.pop(forming, None)
        if self._is_new(pod.uid):
            self._forming[forming].add(pod.uid)
        if forming in self._forming:
            self._work_queue.add(forming)

    def committed(self, decision: Decision) -> None:
        """A new queue or a changed policy may let in what was refused."""
        self._places.committed(decision)
        if self._refused and any(isinstance(c.record, Declaration) for c in decision.changes):
            for forming in self._refused:
                self._work_queue.add(forming)

    def _is_new(self, uid: str) -> bool:
        """While another's gate is on it the pod could not start, so it is given nothing."""
        pod = self._cache.pods.by_uid.get(uid)
        return bool(
            pod
            and pod.gated
            and len(pod.spec.scheduling_gates) == 1
            and label_keys.QUEUE in pod.metadata.labels
            and pod.metadata.namespace in self._cache.namespaces
            and not (pod.terminating or pod.finished or uid in self._reconciler.claimed)
        )

    async def _submit_when_complete(self, forming: FormingGang) -> None:
        self._refused.discard(forming)
        uids = set(filter(self._is_new, self._forming.pop(forming, ())))
        if not uids:
            return
        self._forming[forming] = uids
        pods = sorted((self._cache.pods.by_uid[uid] for uid in uids), key=lambda pod: pod.name)
        try:
            gang = gang_of(pods[0])
            if not gang or self._starts_alone(forming, gang):
                await self._submit(forming, pods[:1], None)
            elif len(pods) >= (size := self._still_to_run(forming, gang)):
                await self._submit_gang(forming, pods[:size], gang)
            elif gang.inferred and self._has_stalled(forming):
                await self._submit_apart(forming, pods[0], f"it has {len(pods)} of {size} pods")
            else:
                self._explain(pods, f"its gang {gang.name} has {len(pods)} of {size} pods")
                return
        except (Refused, Forbidden) as refusal:
            self._explain(pods, f"refused: {refusal}")
            self._refused.add(forming)
            self._work_queue.add_after(forming, REQUEUE_S)
        else:
            self._work_queue.add(forming)

    def _starts_alone(self, forming: FormingGang, gang: PodGang) -> bool:
        if gang.inferred and not self._cache.infers_gangs:
            return True
        return gang.elastic and self._has_started(forming)

    def _has_started(self, forming: FormingGang) -> bool:
        """Whether a workload stands for some of its pods, and has lost none of them."""
        pods, workloads = self._cache.pods.by_uid, self._scheduler.state.workloads
        for id_ in {
            self._reconciler.claimed.get(uid, "") for uid in self._members.get(forming, ())
        }:
            if (workload := workloads.get(id_)) and not workload.outcome:
                own = map(pods.get, workload.spec.labels[label_keys.PODS].split(","))
                if all(pod and not (pod.terminating or pod.finished) for pod in own):
                    return True
        return False

    def _still_to_run(self, forming: FormingGang, gang: PodGang) -> int:
        """A Job does not make again the pods that have succeeded."""
        pods = self._cache.pods.by_uid
        members = [pods[uid] for uid in self._members.get(forming, ())]
        owners = {controller_of(pod) for pod in members if pod.gated} - {()}
        done = (pod for pod in members if pod.status.phase == "Succeeded" and not pod.terminating)
        return gang.size - sum(controller_of(pod) in owners for pod in done) % gang.size

    def _has_stalled(self, forming: FormingGang) -> bool:
        """Pods that are still leaving will be made again, however long their grace."""
        pods, now_s = self._cache.pods.by_uid, time.monotonic()
        if any(pods[uid].terminating for uid in self._members[forming]):
            self._last_joined_s[forming] = now_s
        if (left_s := self._last_joined_s[forming] + INFERRED_GANG_WAIT_S - now_s) > 0:
            self._work_queue.add_after(forming, left_s)
        return left_s <= 0

    async def _submit_gang(self, forming: FormingGang, pods: list[Pod], gang: PodGang) -> None:
        if gang.inferred and (difference := difference_among(pods)):
            await self._submit_apart(forming, pods[0], difference)
        else:
            await self._submit(forming, pods, gang)

    async def _submit_apart(self, forming: FormingGang, pod: Pod, why: str) -> None:
        await self._submit(forming, [pod], None)
        message = f"The pods of {forming.name} start one by one, since {why}"
        await self._events.record(pod, "NoGang", message, "Warning")

    async def _submit(self, forming: FormingGang, pods: list[Pod], gang: PodGang | None) -> None:
        if label_keys.PORT in pods[0].metadata.annotations and not self._cache.intercepts_ports:
            raise Refused(Problem(NOT_INTERCEPTED, label_keys.PORT))
        async with self._rules.submitting(pods) as excluded:
            await self._submit_excluding(forming, pods, gang, excluded)

    async def _submit_excluding(
        self, forming: FormingGang, pods: list[Pod], gang: PodGang | None, excluded: list[str]
    ) -> None:
        cache = self._cache
        # A gang must not be folded to the size of a node that cannot be had.
        nodes = cache.usable() if len(pods) > 1 else cache.offered
        kinds = {name: kind for own in cache.passthrough.values() for name, kind in own.items()}
        write = partial(
            spec_for, pods, gang, cache.pool, nodes, excluded=excluded, passthrough=kinds
        )
        spec = lowered = write()
        caller, labels = identity_of(forming.namespace, cache.pool), spec["labels"]
        judged = self._scheduler.state.declared(PolicySpec)
        whole = await self._as_written(max(pods, key=lambda p: bool(p.taken))) if judged else None
        key, number = labels[label_keys.PODS], self._places.take(caller.user, labels)
        try:
            try:
                id_ = await self._scheduler.submit(caller, spec, key, whole, number)
            except Refused as refusal:
                lowered = write({p.field for p in refusal.problems})
                if lowered == spec:
                    raise
                id_ = await self._scheduler.submit(caller, lowered, key, whole, number)
        except (Refused, Forbidden):
            self._places.keep(caller.user, labels, number)
            raise
        self._reconciler.claim(id_, [pod.uid for pod in pods])
        if lowered.get("tier") != spec.get("tier"):
            await self._events.record(
                pods[0], "NotOnline", NOT_ONLINE.format(caller.user), "Warning"
            )

    async def _as_written(self, pod: Pod) -> Json:
        """All of it, with its GPU requests, for policies to look at."""
        whole: Json = msgspec.json.decode(await self._api.call("GET", pod.path))
        for container in whole["spec"]["containers"]:
            if count := pod.taken.get(container["name"]):
                for kind in ("requests", "limits"):
                    container["resources"].setdefault(kind, {})[label_keys.GPU] = str(count)
        return whole

    def _explain(self, pods: list[Pod], reason: str) -> None:
        for pod in pods:
            self._events.waits(pod, lambda: reason)
