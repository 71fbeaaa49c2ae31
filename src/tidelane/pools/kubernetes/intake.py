"""Gated pods become workloads: each alone, or a gang once all its pods are there."""

from collections import defaultdict
from typing import NamedTuple

import msgspec

from tidelane.model.changes import Decision
from tidelane.model.errors import Forbidden, Refused
from tidelane.model.records import Declaration
from tidelane.model.specs.governance import PolicySpec
from tidelane.pools.hosting import Scheduler
from tidelane.pools.kubernetes import marks
from tidelane.pools.kubernetes.adoption import identity_of, job_for
from tidelane.pools.kubernetes.annotations import read_gang
from tidelane.pools.kubernetes.api import Api
from tidelane.pools.kubernetes.objects import Json, Pod
from tidelane.pools.kubernetes.reasons import Reasons
from tidelane.pools.kubernetes.steward import Steward
from tidelane.pools.kubernetes.turns import Turns
from tidelane.pools.kubernetes.view import View

AT_ONCE = 256
"""These wait for the server's next commit, and share it."""
ASK_AGAIN_S = 60.0


class Party(NamedTuple):
    namespace: str
    name: str
    """Of the gang, or else the pod's uid."""


class Intake:
    def __init__(
        self, api: Api, view: View, scheduler: Scheduler, steward: Steward, reasons: Reasons
    ) -> None:
        self._api, self._view, self._scheduler = api, view, scheduler
        self._steward, self._reasons = steward, reasons
        self._parties: dict[Party, set[str]] = defaultdict(set)
        self._refused: set[Party] = set()
        self._turns = Turns(self._take_in, AT_ONCE)

    async def run(self) -> None:
        await self._turns.run()

    def pod_changed(self, pod: Pod) -> None:
        party = Party(pod.metadata.namespace, pod.metadata.annotations.get(marks.GANG, pod.uid))
        if self._is_new(pod.uid):
            self._parties[party].add(pod.uid)
        if party in self._parties:
            self._turns.add(party)

    def committed(self, decision: Decision) -> None:
        """A new queue or a changed policy may let in what was refused."""
        if self._refused and any(isinstance(c.record, Declaration) for c in decision.changes):
            for party in self._refused:
                self._turns.add(party)

    def _is_new(self, uid: str) -> bool:
        """While another's gate is on it the pod could not start, so it is given nothing."""
        pod = self._view.pods.by_uid.get(uid)
        return bool(
            pod
            and pod.gated
            and len(pod.spec.scheduling_gates) == 1
            and marks.QUEUE in pod.metadata.labels
            and pod.metadata.namespace in self._view.namespaces
            and not (pod.terminating or pod.finished or uid in self._steward.claimed)
        )

    async def _take_in(self, party: Party) -> None:
        self._refused.discard(party)
        uids = set(filter(self._is_new, self._parties.pop(party, ())))
        if not uids:
            return
        self._parties[party] = uids
        pods = sorted((self._view.pods.by_uid[uid] for uid in uids), key=lambda pod: pod.name)
        try:
            gang = read_gang(pods[0].metadata.annotations)
            if gang and len(pods) < gang.size:
                self._explain(pods, f"its gang {gang.name} has {len(pods)} of {gang.size} pods")
                return
            await self._submit(party, pods[: gang.size if gang else 1])
        except (Refused, Forbidden) as refusal:
            self._explain(pods, f"refused: {refusal}")
            self._refused.add(party)
            self._turns.add_after(party, ASK_AGAIN_S)
        else:
            self._turns.add(party)

    async def _submit(self, party: Party, pods: list[Pod]) -> None:
        view = self._view
        # A gang must not be folded to the size of a node that cannot be had.
        nodes = view.usable() if len(pods) > 1 else view.offered
        spec = job_for(pods, view.pool, nodes)
        caller, key = identity_of(party.namespace, view.pool), spec["labels"][marks.PODS]
        judged = self._scheduler.state.declared(PolicySpec)
        whole = await self._as_written(max(pods, key=lambda p: bool(p.taken))) if judged else None
        try:
            id_ = await self._scheduler.submit(caller, spec, key, whole)
        except Refused as refusal:
            lowered = job_for(pods, view.pool, nodes, {p.field for p in refusal.problems})
            if lowered == spec:
                raise
            id_ = await self._scheduler.submit(caller, lowered, key, whole)
        self._steward.claim(id_, [pod.uid for pod in pods])

    async def _as_written(self, pod: Pod) -> Json:
        """All of it, with its GPU requests, for policies to look at."""
        whole: Json = msgspec.json.decode(await self._api.call("GET", pod.path))
        for container in whole["spec"]["containers"]:
            if count := pod.taken.get(container["name"]):
                for kind in ("requests", "limits"):
                    container["resources"].setdefault(kind, {})[marks.GPU] = str(count)
        return whole

    def _explain(self, pods: list[Pod], reason: str) -> None:
        for pod in pods:
            self._reasons.waits(pod, lambda: reason)
