"""Keeping work off the nodes that Kubernetes' rules forbid, or that kube-scheduler has refused.

The core knows nothing of these rules. It is told which nodes they exclude, when a pod is submitted
and whenever that changes. A pod cannot be moved once it is pinned, so the last check comes then.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial

from tidelane.model.changes import Decision
from tidelane.model.hosting import Disrupted, NodesExcluded, excluded_nodes
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import LEAVING
from tidelane.model.units import counted
from tidelane.pools.hosting import SchedulerHandle
from tidelane.pools.kubernetes.annotations import adopted_uids
from tidelane.pools.kubernetes.client.api import Api, ApiError
from tidelane.pools.kubernetes.client.objects import Pod
from tidelane.pools.kubernetes.controller import predicates
from tidelane.pools.kubernetes.controller.cache import ClusterCache
from tidelane.pools.kubernetes.controller.gangs import pods_by_node, workers_of
from tidelane.pools.kubernetes.controller.predicates import Placed, Rule
from tidelane.pools.kubernetes.controller.volume_topology import VolumeTopology, claims_of

log = logging.getLogger(__name__)

REVIEW_S = 1.0
REFUSAL_S = 600.0
"""How long a refusal is remembered. Its cause, such as a port in use, may pass."""


class NodeRules:
    def __init__(self, api: Api, cache: ClusterCache, scheduler: SchedulerHandle) -> None:
        self._cache, self._scheduler, self._volumes = cache, scheduler, VolumeTopology(api)
        self._turn = asyncio.Lock()
        self._ruled: dict[str, str] = {}
        """The workloads that some rule applies to, and why nodes are excluded for each."""
        self._repelling: set[str] = set()
        """The uids of pods with required anti-affinity, which binds other pods as well."""
        self._refused: dict[str, dict[str, float]] = {}
        """By controller, or by workload for the pod of a spec: until when each node is avoided."""
        self._permitted: set[str] = set()
        """Workloads that have passed the last check, though their pods may still show as gated."""

    async def run(self) -> None:
        for workload in self._scheduler.state.workloads.values():
            self._notice(workload)
        while True:
            began_s = time.monotonic()
            try:
                await self._review()
            except ApiError as error:
                log.warning("cannot read a volume claim: %s", error)
            # However many pods wait, this takes at most a tenth of the server's time.
            await asyncio.sleep(max(REVIEW_S, 9 * (time.monotonic() - began_s)))

    def committed(self, decision: Decision) -> None:
        for change in decision.changes:
            if isinstance(change.record, Workload):
                self._notice(change.record)

    def pod_changed(self, pod: Pod) -> None:
        live = pod.uid in self._cache.pods.by_uid and not pod.finished
        repels = live and predicates.terms_of(pod, "podAntiAffinity")
        (self._repelling.add if repels else self._repelling.discard)(pod.uid)

    @asynccontextmanager
    async def submitting(self, pods: Sequence[Pod]) -> AsyncIterator[list[str]]:
        """The nodes to exclude at first. Pods that depend on each other take turns."""
        for pod in pods:
            await self._volumes.read(pod)
        async with self._turn if any(map(predicates.depends_on_others, pods)) else nullcontext():
            yield sorted(self._excluded(pods, None))

    def permit(self, workload: Workload, pods: Sequence[Pod], members: list[Allocation]) -> bool:
        """Whether the pods may be pinned where they were placed. If not, they are placed anew."""
        if not all(pod.gated for pod in pods):
            return True
        excluded = self._excluded(pods, workload)
        if not (wrong := next((member for member in members if member.node in excluded), None)):
            self._permitted.add(workload.id)
            return True
        self._permitted.discard(workload.id)
        self._exclude(workload, excluded)
        cause = f"its node {wrong.node} is excluded by {excluded[wrong.node]}"
        self._scheduler.post(Disrupted(wrong.id, cause))
        return False

    def refused(self, workload: Workload, pod: Pod) -> None:
        """Its successor, or the next attempt of a spec, is not sent to the same node."""
        created = self._cache.is_created(pod)
        nodes = self._refused.setdefault(workload.id if created else pod.controller, {})
        nodes[self._cache.pinned_node(pod)] = time.monotonic() + REFUSAL_S
        if created:
            self._exclude(workload, self._excluded([], workload))

    def explanation(self, workload: str) -> str:
        return self._ruled.get(workload, "")

    def _notice(self, workload: Workload) -> None:
        """A rule that excludes nothing yet may do so by the time that there is room."""
        if workload.outcome or workload.id in self._ruled:
            return
        pods = self._gated_pods(workload.id)
        ruled = any(predicates.depends_on_others(pod) or claims_of(pod) for pod in pods)
        if ruled or excluded_nodes(workload.shape):
            self._ruled.setdefault(workload.id, "")

    async def _review(self) -> None:
        now_s, waiting = time.monotonic(), list[Pod]()
        self._permitted = {id_ for id_ in self._permitted if self._gated_pods(id_)}
        for key, nodes in list(self._refused.items()):
            self._refused[key] = {node: end_s for node, end_s in nodes.items() if end_s > now_s}
            if not self._refused[key]:
                del self._refused[key]
        for id_ in list(self._ruled):
            for pod in (pods := self._gated_pods(id_)):
                await self._volumes.read(pod)
            workload = self._scheduler.state.workloads.get(id_)
            if workload and not workload.outcome and (pods or not self._uids(workload)):
                self._exclude(workload, self._excluded(pods, workload))
                waiting += pods
            else:
                del self._ruled[id_]
            await asyncio.sleep(0)
        self._volumes.keep_only(waiting)

    def _exclude(self, workload: Workload, excluded: Mapping[str, str]) -> None:
        causes = Counter(excluded.values()).items()
        self._ruled[workload.id] = "".join(
            f"; {cause} excludes {counted(nodes, 'node')}" for cause, nodes in causes
        )
        # Only this pool's nodes are its to decide, and never those that the user left out.
        kept = excluded_nodes(workload.shape) - self._cache.nodes.keys()
        if not self._uids(workload):
            kept |= set(getattr(workload.spec, "exclude_nodes", ()))
        if (nodes := kept | excluded.keys()) != excluded_nodes(workload.shape):
            self._scheduler.post(NodesExcluded(workload.id, tuple(sorted(nodes))))

    def _excluded(self, pods: Sequence[Pod], workload: Workload | None) -> dict[str, str]:
        """The rule that excludes each node. A launcher may go elsewhere, so it has no say."""
        workers, offered = workers_of(pods), self._cache.offered
        alike = {(pod.controller, repr(pod.spec.volumes)): pod for pod in workers}.values()
        rules = [rule for pod in alike for rule in self._rules(pod, pods, workload)]
        excluded = {
            name: rule.name
            for rule in rules
            for name, node in offered.items()
            if not rule.allows(node)
        }
        for key in (*(pod.controller for pod in alike), workload.id if workload else ""):
            excluded |= dict.fromkeys(self._refused.get(key, ()), "a refusal by kube-scheduler")
        return excluded

    def _rules(self, pod: Pod, gang: Sequence[Pod], workload: Workload | None) -> Iterator[Rule]:
        cache = self._cache
        if predicates.REQUIRED in pod.spec.affinity.get("nodeAffinity", {}):
            yield Rule("node affinity", partial(predicates.selects_node, pod))
        yield from self._volumes.rules_for(pod)
        depends = predicates.depends_on_others(pod)
        own = {member.uid for member in gang}
        uids = (cache.pods.by_uid.keys() if depends else self._repelling) - own
        others = list(self._placed([cache.pods.by_uid[uid] for uid in uids], workload))
        yield from predicates.rules_against(pod, others)
        if depends:
            yield from predicates.rules_among(pod, gang, others, cache.offered.values())

    def _placed(self, pods: list[Pod], asking: Workload | None) -> Iterator[Placed]:
        """Pods that are not pinned yet count where the core has put them, if they came first."""
        cache, state = self._cache, self._scheduler.state
        promised: dict[str, str] = {}
        if gated := {pod.uid for pod in pods if pod.gated}:
            for id_ in {a.workload for a in state.allocations.values() if a.stage not in LEAVING}:
                other = state.workloads[id_]
                earlier = not asking or other.number < asking.number or id_ in self._permitted
                if earlier and not gated.isdisjoint(self._uids(other)):
                    promised |= self._promised(other)
        for pod in pods:
            name = cache.node_of(pod) if pod.spec.node_name else cache.pinned_node(pod)
            if not pod.finished and (node := cache.nodes.get(name or promised.get(pod.uid, ""))):
                yield Placed(pod, node)

    def _promised(self, workload: Workload) -> dict[str, str]:
        members, known = self._scheduler.state.members(workload.id), self._cache.pods.by_uid
        uids = self._uids(workload)
        if len(members) != workload.spec.nodes.min or not all(uid in known for uid in uids):
            return {}
        groups = pods_by_node([known[uid] for uid in uids], len(members))
        return {pod.uid: m.node for m, group in zip(members, groups, strict=True) for pod in group}

    def _gated_pods(self, id_: str) -> list[Pod]:
        workload, known = self._scheduler.state.workloads.get(id_), self._cache.pods.by_uid
        pods = [known[uid] for uid in self._uids(workload) if uid in known] if workload else []
        return pods if all(pod.gated for pod in pods) else []

    def _uids(self, workload: Workload) -> list[str]:
        return adopted_uids(workload.owner, workload.spec.labels, self._cache.pool)
