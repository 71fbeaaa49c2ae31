"""Whether a workload may run on a node at all, whatever is free there."""

from collections import Counter
from collections.abc import Hashable

from tidelane.core.placement.lending import is_lent_to
from tidelane.core.state.capacity import kind_of
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import all_free, fits
from tidelane.model.hardware import Hardware, Pairs
from tidelane.model.records import Workload
from tidelane.model.specs.node_choice import CHECKPOINTS_LABEL

MAX_REMEMBERED = 4096


def selector_of(state: ClusterState, workload: Workload) -> Pairs:
    """The labels that its next nodes must have."""
    selector, within = workload.shape.selector, workload.spec.within
    if workload.spec.data:
        selector += state.data.site_terms(workload.spec.data)
    if not workload.is_service and workload.job.checkpoints:
        selector += ((CHECKPOINTS_LABEL, "true"),)
    if workload.start_on and not workload.attempt and not state.is_placed(workload.id):
        if workload.spec.nodes.min == 1:
            return (*selector, ("node", workload.start_on))
    elif within and not workload.is_service:
        for member in state.members(workload.id)[:1]:
            return (*selector, (within, state.node_infos[member.node].labels.get(within, "")))
    return selector


def needed_until_ns(state: ClusterState, workload: Workload) -> int:
    return state.now + (workload.time_limit_ns or 0)


def suits(state: ClusterState, info: NodeInfo, workload: Workload) -> bool:
    if not info.open or needed_until_ns(state, workload) >= info.node.expires_ns:
        return False
    reserved = state.advance_reservations.on_node
    if reserved and not is_lent_to(state, info.node.id, workload, state.now):
        return False
    if not info.matches(selector_of(state, workload)):
        return False
    return not workload.spec.data or state.data.admits(workload, info)


def waits_for_data(state: ClusterState, workload: Workload) -> bool:
    """Whether free GPUs would not help. A service counts on the fetches that are under way."""
    if state.data.is_assumed(workload):
        return False
    if workload.is_service and state.data.fetching_nodes(workload):
        return True
    among, infos = state.data.admitted_among(workload), state.node_infos
    needed, within = workload.spec.nodes.min, workload.spec.within
    by_domain: dict[str | None, int] = {}
    for name in infos if among is None else among:
        info = infos[name]
        if suits(state, info, workload) and fits(info.empty, info.node.hardware, workload.shape):
            domain = within and info.labels.get(within)
            by_domain[domain] = by_domain.get(domain, 0) + 1
            if by_domain[domain] >= needed:
                return False
    return True


class Feasibility:
    """Whether the open nodes could hold a workload if they were empty."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._widest: dict[Hashable, int] = {}
        self._kinds: dict[Hashable, Counter[tuple[Hardware, str | None]]] = {}
        self._node_changes = -1

    def has_nodes_for(self, workload: Workload) -> bool:
        state, shape, within = self._state, workload.shape, workload.spec.within
        if self._node_changes != state.node_changes or len(self._widest) > MAX_REMEMBERED:
            self._node_changes, self._widest, self._kinds = state.node_changes, {}, {}
        selector = selector_of(state, workload)
        if (key := (shape, selector, within)) not in self._widest:
            by_domain = Counter[str | None]()
            for (kind, domain), nodes in self._count(selector, within).items():
                by_domain[domain] += nodes * fits(all_free(kind), kind, shape)
            del by_domain[None]
            self._widest[key] = max(by_domain.values(), default=0)
        return self._widest[key] >= workload.spec.nodes.min

    def _count(self, selector: Pairs, within: str | None) -> Counter[tuple[Hardware, str | None]]:
        if (selector, within) not in self._kinds:
            self._kinds[selector, within] = Counter(
                (kind_of(info.node.hardware), info.labels.get(within) if within else "")
                for info in self._state.node_infos.values()
                if info.open and info.matches(selector)
            )
        return self._kinds[selector, within]
