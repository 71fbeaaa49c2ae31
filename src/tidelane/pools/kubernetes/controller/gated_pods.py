"""Gated pods become workloads: each alone, or a gang once all its pods are there."""

from collections import defaultdict
from typing import NamedTuple

import msgspec

from tidelane.model.changes import Decision
from tidelane.model.errors import Forbidden, Refused
from tidelane.model.records import Declaration
from tidelane.model.specs.governance import PolicySpec
from tidelane.pools.hosting import SchedulerHandle
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.annotations import read_gang
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.objects import Json, Pod
from tidelane.pools.kubernetes.client.work_queue import WorkQueue
from tidelane.pools.kubernetes.controller.adoption import identity_of, job_for
from tidelane.pools.kubernetes.controller.cache import ClusterCache
from tidelane.pools.kubernetes.controller.events import PendingEvents
from tidelane.pools.kubernetes.controller.pod_reconciler import PodReconciler

WORKERS = 256
"""These wait for the server's next commit, and share it."""
REQUEUE_S = 60.0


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
    ) -> None:
        self._api, self._cache, self._scheduler = api, cache, scheduler
        self._reconciler, self._events = reconciler, events
        self._forming: dict[FormingGang, set[str]] = defaultdict(set)
        self._refused: set[FormingGang] = set()
        self._work_queue = WorkQueue(self._submit_when_complete, WORKERS)

    async def run(self) -> None:
        await self._work_queue.run()

    def pod_changed(self, pod: Pod) -> None:
        forming = FormingGang(
            pod.metadata.namespace, pod.metadata.annotations.get(label_keys.GANG, pod.uid)
        )
        if self._is_new(pod.uid):
            self._forming[forming].add(pod.uid)
        if forming in self._forming:
            self._work_queue.add(forming)

    def committed(self, decision: Decision) -> None:
        """A new queue or a changed policy may let in what was refused."""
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
            gang = read_gang(pods[0].metadata.annotations)
            if gang and len(pods) < gang.size:
                self._explain(pods, f"its gang {gang.name} has {len(pods)} of {gang.size} pods")
                return
            await self._submit(forming, pods[: gang.size if gang else 1])
        except (Refused, Forbidden) as refusal:
            self._explain(pods, f"refused: {refusal}")
            self._refused.add(forming)
            self._work_queue.add_after(forming, REQUEUE_S)
        else:
            self._work_queue.add(forming)

    async def _submit(self, forming: FormingGang, pods: list[Pod]) -> None:
        cache = self._cache
        # A gang must not be folded to the size of a node that cannot be had.
        nodes = cache.usable() if len(pods) > 1 else cache.offered
        spec = job_for(pods, cache.pool, nodes)
        caller, key = identity_of(forming.namespace, cache.pool), spec["labels"][label_keys.PODS]
        judged = self._scheduler.state.declared(PolicySpec)
        whole = await self._as_written(max(pods, key=lambda p: bool(p.taken))) if judged else None
        try:
            id_ = await self._scheduler.submit(caller, spec, key, whole)
        except Refused as refusal:
            lowered = job_for(pods, cache.pool, nodes, {p.field for p in refusal.problems})
            if lowered == spec:
                raise
            id_ = await self._scheduler.submit(caller, lowered, key, whole)
        self._reconciler.claim(id_, [pod.uid for pod in pods])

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
