"""Freeing GPUs that are idle only because of the memory that offloaded work has left on them.

A card's reserve holds the leftovers of two beside a running job. With a third, only those three can
run there, and all may be waiting for something else. Then one offloaded job is evicted.
"""

from tidelane.core.lifecycle.transitions import evict
from tidelane.core.placement.feasibility import suits
from tidelane.core.preemption.cost import eviction_cost_ns
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import Cause
from tidelane.core.state.resources import Free, book, usable_devices
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import ON_HOST, Stage
from tidelane.model.units import MINUTE

LOOK_EVERY_NS = MINUTE


class LeftoverMemory:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._changed = state.change_logs[self] = dict.fromkeys(state.node_infos)
        self._idle_since_ns: dict[str, int] = {}
        self._look_ns = 0

    def free_up(self) -> None:
        state, is_wanted = self._state, self._changed or self._idle_since_ns
        if not (is_wanted and state.suspended.groups and state.pending):
            return
        if state.now >= self._look_ns:
            self._look_ns = state.now + LOOK_EVERY_NS
            since, self._idle_since_ns = self._idle_since_ns, {}
            for name in [*(since | self._changed)]:
                if (info := state.node_infos.get(name)) and _is_crowded(info):
                    self._weigh(info, since.get(name, state.now))
            self._changed.clear()
        # Attempts that were rolled back mark nodes too. An alarm for them would bring on more.
        if self._idle_since_ns or (self._changed and state.changes):
            state.set_alarm("leftover memory", self._look_ns)

    def _weigh(self, info: NodeInfo, since_ns: int) -> None:
        """It waits until the idle GPUs have cost as much as the eviction would."""
        state, classes = self._state, self._state.pending.classes.values()
        heads = [alike.head for alike in classes if alike.outcome.blocked in _FOR_ROOM]
        options = [
            (eviction_cost_ns(state, each, each.size) // gpus, each.id)
            for each in info.allocations.values()
            if each.stage is Stage.OFFLOADED and each.workload not in state.services
            if (gpus := _gpus_opened(state, info, each, heads))
        ]
        if options:
            patience_ns, id_ = min(options)
            if state.now < since_ns + patience_ns:
                self._idle_since_ns[info.node.id] = since_ns
            else:
                cause = "evicted, because its leftover GPU memory blocked other jobs"
                evict(state, state.allocations[id_], cause)


_FOR_ROOM = (Cause.NO_ROOM, Cause.NODES_RESERVED)


def _is_crowded(info: NodeInfo) -> bool:
    return any(c.job_milli > 0 and c.spare_mib < c.unclaimed_mib * 0.9 for c in info.planned.cards)


def _gpus_opened(
    state: ClusterState, info: NodeInfo, offloaded: Allocation, pending: list[Workload]
) -> int:
    """How many more GPUs a pending one-node job could use without its leftovers."""
    hardware, owner = info.node.hardware, state.workloads[offloaded.workload]
    without = book(info.planned, hardware, offloaded, ON_HOST, -1)

    def usable(free: Free, job: Workload) -> int:
        gpus = len(usable_devices(free, hardware, job.shape))
        return gpus if gpus >= job.shape.gpus > 0 else 0

    gains = (
        usable(without, job) - usable(info.planned, job)
        for job in pending
        if job.spec.nodes.min == 1 and not owner.held and suits(state, info, job)
    )
    return max(gains, default=0)
