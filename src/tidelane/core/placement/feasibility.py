"""Whether the open nodes could hold a job at all. Nothing is kept for one that they could not."""

from collections import Counter
from collections.abc import Hashable

from tidelane.core.placement.search import selector_of
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import fits
from tidelane.model.records import Workload

MAX_REMEMBERED = 4096


class Feasibility:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._known: dict[Hashable, int] = {}
        self._node_changes = -1

    def has_nodes_for(self, job: Workload) -> bool:
        return self.widest(job) >= job.job.nodes.min

    def widest(self, job: Workload) -> int:
        """The most members that would fit if nothing else ran."""
        state, within = self._state, job.job.within
        if self._node_changes != state.node_changes or len(self._known) > MAX_REMEMBERED:
            self._node_changes, self._known = state.node_changes, {}
        selector = selector_of(state, job)
        if (key := (job.shape, selector, within)) not in self._known:
            classes = state.node_indexes[selector].classes()
            kinds = {each.kind for each in classes}
            able = {kind for kind in kinds if fits(kind.empty, kind.hardware, job.shape)}
            groups = [each.infos for each in classes if each.kind in able]
            if within:
                values = Counter(r.labels.get(within) for infos in groups for r in infos.values())
                del values[None]
                self._known[key] = max(values.values(), default=0)
            else:
                self._known[key] = sum(map(len, groups))
        return self._known[key]
