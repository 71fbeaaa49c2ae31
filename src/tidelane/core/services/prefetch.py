"""Fetching a service's weights to the nodes that its next replicas will use, ahead of demand."""

from collections.abc import Mapping
from functools import partial
from itertools import islice

from tidelane.core.placement.feasibility import suits
from tidelane.core.preemption.claim import USUAL, Claim, Grounds
from tidelane.core.scheduling.backfill import emptiest_first
from tidelane.core.scheduling.staging import MAX_PLACED, Staging
from tidelane.core.services.targets import Target
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import Cause
from tidelane.core.state.resources import fits
from tidelane.model.records import Workload
from tidelane.model.specs.dataset import SITE_LABEL
from tidelane.model.units import MINUTE, NEVER, SECOND

LOOK_EVERY_NS = 10 * SECOND
LEAD_MARGIN_NS = 5 * MINUTE
"""A fetch begins this long before it must, if it goes at half the expected speed."""


class Prefetcher:
    def __init__(self, state: ClusterState, staging: Staging, targets: Mapping[str, Target]):
        self._state, self._staging, self._targets = state, staging, targets
        self._look_ns = 0
        self._seen: dict[str, tuple[int, ...]] = {}

    def run(self) -> None:
        """A service that lacks replicas is looked at when it has news, and all now and then."""
        state, kept_for = self._state, self._staging.kept_for
        if not (state.data.datasets or kept_for):
            return
        for id_ in kept_for.keys() - state.services.keys():
            del kept_for[id_], self._seen[id_]
        is_due = state.now >= self._look_ns
        if is_due:
            self._look_ns = state.now + LOOK_EVERY_NS
        for id_ in list(state.services if is_due else state.missing_replicas):
            service, target = state.workloads[id_], self._targets.get(id_)
            if service.spec.data and target:
                news = service.version, target.awake, state.node_changes, state.data.changes
                if is_due or self._seen.get(id_) != news:
                    self._seen[id_] = news
                    self._look_at(service, target)

    def _look_at(self, service: Workload, target: Target) -> None:
        state, staging, lead_ns = self._state, self._staging, self._lead_ns(service)
        wanted = max(target.ahead(state.now, service.service, lead_ns), target.total)
        gangs: list[list[NodeInfo]] = []
        if (more := min(wanted - target.index.size, MAX_PLACED)) > 0:
            claim = Claim(service, service.spec.nodes.min, USUAL | Grounds.EXTRAS)
            gangs = staging.place([claim] * more, service)
            if len(gangs) < more:
                gangs += self._without_room(service, target)
        infos = [info for gang in gangs for info in gang]
        staging.kept_for[service.id] = frozenset(info.node.id for info in infos)
        if gangs:
            staging.fetch(service, gangs)
        windows = target.forecast.ceilings + target.forecast.booked
        rises = (window.from_ns - lead_ns - target.index.start_ns for window in windows)
        due_ns = min((max(ns, self._look_ns) for ns in rises if ns > state.now), default=NEVER)
        if any(state.data.lacking(service.spec.data, info) for info in infos):
            due_ns = self._look_ns
        state.set_alarm(f"prefetch {service.id}", due_ns)

    def _without_room(self, service: Workload, target: Target) -> list[list[NodeInfo]]:
        """Its replicas will take the place of its old ones, or a fair share from its equals."""
        state, can_fetch = self._state, self._staging.can_fetch(service)
        gangs = (state.gang(replica) for replica in target.index.outgoing.all())
        old = [[state.node_infos[member.node] for member in gang] for gang in gangs]
        missing = state.missing_replicas.get(service.id)
        with state.data.assuming(service, can_fetch):
            old = [gang for gang in old if all(suits(state, info, service) for info in gang)]
            if old or not (missing and missing.outcome.blocked is Cause.DATA):
                return old
            infos = sorted(emptiest_first(state), key=partial(state.data.distance, service))
            able = (info for info in infos if fits(info.empty, info.node.hardware, service.shape))
            suited = (info for info in able if suits(state, info, service))
            return [list(islice(suited, service.spec.nodes.min))]

    def _lead_ns(self, service: Workload) -> int:
        sites = [*self._state.capacity.labels.get(SITE_LABEL, ()), None]
        transfers = (self._state.data.transfer(service.spec.data, site) for site in sites)
        return LEAD_MARGIN_NS + 2 * max((each.duration_ns for each in transfers if each), default=0)
