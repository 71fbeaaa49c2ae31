"""Which paused and offloaded jobs are worth a look in this round."""

from tidelane.core.state.cluster_state import CYCLE_ALARM, ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.model.records import Allocation, Workload
from tidelane.model.shape import Shape, Sharing
from tidelane.model.states import STAGE_RESOURCES, SUSPENDED
from tidelane.model.units import MINUTE, NEVER, WHOLE_GPU

LONG_NS = 15 * MINUTE
"""After this, a parked job gives up its place if there is room elsewhere."""
LOOK_EVERY_NS = MINUTE


class SuspendedJobs:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._changed = state.change_logs[self] = dict.fromkeys(state.node_infos)
        self._long: list[str] = []
        self._look_ns = 0

    def that_may_return(self) -> list[Workload]:
        """A job can return only to its own nodes, so nothing else need have changed for it."""
        state = self._state
        if not state.suspended.groups:
            return []
        if state.queues.bind_anyone:
            return self._whole(list(state.suspended.groups))
        infos = (state.node_infos[name] for name in self._changed if name in state.node_infos)
        here = (id_ for info in infos for id_ in _not_shut_out(state, info))
        return self._whole(list(dict.fromkeys(here)))

    def that_would_move(self) -> list[Workload]:
        """Of those parked for long, the oldest of each size."""
        state = self._state
        if not state.suspended.groups:
            return []
        if state.now >= self._look_ns:
            oldest: dict[tuple[Shape, int], str] = {}
            for job in sorted(self._whole(list(state.suspended.groups)), key=lambda j: j.number):
                if is_long_parked(state, job):
                    oldest.setdefault((job.shape, job.job.nodes.min), job.id)
            self._long, self._look_ns = list(oldest.values()), state.now + LOOK_EVERY_NS
        return [job for job in self._whole(self._long) if is_long_parked(state, job)]

    def round_over(self, moved_any: bool) -> None:
        self._changed.clear()
        if moved_any:
            self._look_ns = 0
        state = self._state
        # Whether a job has been parked for long changes with no event to say so.
        young = state.last_suspended_ns + LONG_NS + LOOK_EVERY_NS > state.now
        wanted = moved_any or (young and state.suspended.groups)
        state.set_alarm(
            CYCLE_ALARM + "parked", max(self._look_ns, state.now + 1) if wanted else NEVER
        )

    def _whole(self, ids: list[str]) -> list[Workload]:
        state = self._state
        jobs = (state.workloads[id_] for id_ in ids if id_ in state.suspended.groups)
        return [job for job in jobs if not job.is_service and parked_members(state, job)]


def _not_shut_out(state: ClusterState, info: NodeInfo) -> list[str]:
    """The jobs parked here, but for those that need all of a card that an online replica has."""
    parked, served = [], set[int]()
    for each in info.allocations.values():
        if each.shape.sharing is Sharing.BURSTS:
            if STAGE_RESOURCES[each.stage].planned.gpu_memory:
                served.update(each.devices)
        elif each.stage in SUSPENDED:
            parked.append(each)
    return [
        job.workload
        for job in parked
        if served.isdisjoint(job.devices)
        or job.shape.gpu_memory_mib
        or job.shape.milli < WHOLE_GPU
        or state.workloads[job.workload].spec.tier == "online"
    ]


def parked_members(state: ClusterState, job: Workload) -> list[Allocation]:
    """All its members if all are set aside, and its owner has not paused it; else none."""
    aside = state.suspended.groups.get(job.id, ())
    members = state.members(job.id) if aside and not job.held else []
    return members if len(members) == len(aside) else []


def is_long_parked(state: ClusterState, job: Workload) -> bool:
    members = parked_members(state, job)
    return bool(members) and state.now >= members[0].since_ns + LONG_NS
