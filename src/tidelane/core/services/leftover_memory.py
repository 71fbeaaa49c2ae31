"""Clearing cards that are idle only because of what sleepers have left on them.

A card's reserve holds the residues of two sleepers beside a job, and a standby replica is one of
them. With two parked jobs as well, only those can run there, and both may be gangs that wait for
other nodes. Then one of them gives up its place, and starts again from its checkpoint.
"""

from tidelane.core.lifecycle.transitions import evict
from tidelane.core.placement.search import suits
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import Free, book, usable_devices
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import PARKED, Stage
from tidelane.model.units import MINUTE, NEVER

LOOK_EVERY_NS = MINUTE
RESTART_NS = MINUTE


class Crowding:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._changed = state.change_logs[self] = dict.fromkeys(state.node_infos)
        self._idle_since_ns: dict[str, int] = {}
        self._look_ns = 0

    def clear(self) -> None:
        state = self._state
        if not state.pending.lines or not (self._changed or self._idle_since_ns):
            return
        if state.now >= self._look_ns:
            self._look_ns = state.now + LOOK_EVERY_NS
            since, self._idle_since_ns = self._idle_since_ns, {}
            for name in [*(since | self._changed)]:
                if (info := state.node_infos.get(name)) and _is_crowded(info):
                    self._weigh(info, since.get(name, state.now))
            self._changed.clear()
        pending = self._changed or self._idle_since_ns
        state.set_alarm("crowding", self._look_ns if pending else NEVER)

    def _weigh(self, info: NodeInfo, since_ns: int) -> None:
        """It waits until the idle cards have cost as much as the eviction would."""
        state = self._state
        firsts = [state.workloads[line[0][1]] for line in state.pending.lines.values()]
        options = [
            (_loss_ns(parked) // cards, parked.id)
            for parked in info.allocations.values()
            if parked.stage is Stage.OFFLOADED and parked.workload not in state.services
            if (cards := _cards_opened(state, info, parked, firsts))
        ]
        if options:
            patience_ns, id_ = min(options)
            if state.now < since_ns + patience_ns:
                self._idle_since_ns[info.node.id] = since_ns
            else:
                evict(state, state.allocations[id_], "what it left on its GPUs kept them idle")


def _is_crowded(info: NodeInfo) -> bool:
    return any(c.job_milli > 0 and c.spare_mib < c.unclaimed_mib * 0.9 for c in info.planned.cards)


def _cards_opened(
    state: ClusterState, info: NodeInfo, parked: Allocation, waiting: list[Workload]
) -> int:
    """How many more cards a waiting job of one node could use without its residue."""
    hardware, owner = info.node.hardware, state.workloads[parked.workload]
    without = book(info.planned, hardware, parked, PARKED, -1)

    def usable(free: Free, job: Workload) -> int:
        cards = len(usable_devices(free, hardware, job.shape))
        return cards if cards >= job.shape.gpus > 0 else 0

    gains = (
        usable(without, job) - usable(info.planned, job)
        for job in waiting
        if job.job.nodes.min == 1 and not owner.held and suits(state, info, job)
    )
    return max(gains, default=0)


def _loss_ns(parked: Allocation) -> int:
    unsaved_ns = max(parked.since_ns - parked.saved_ns, 0)
    return (unsaved_ns + RESTART_NS) * parked.size * len(parked.devices)
