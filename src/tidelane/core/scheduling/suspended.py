"""Which paused and offloaded jobs are worth a look in this cycle."""

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.model.records import Allocation, Workload
from tidelane.model.shape import Shape, Sharing
from tidelane.model.states import STAGE_RESOURCES, SUSPENDED
from tidelane.model.units import MINUTE, NEVER, WHOLE_GPU

LONG_NS = 15 * MINUTE
"""After this, a suspended job gives up its place if there is room elsewhere."""
LOOK_EVERY_NS = MINUTE


class SuspendedJobs:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._changed = state.change_logs[self] = dict.fromkeys(state.node_infos)
        self._long: list[str] = []
        self._look_ns = 0
        self.moved_any = False

    def that_may_resume(self) -> list[Workload]:
        """A job can resume only on its own nodes, so nothing else need have changed for it."""
        state = self._state
        if not state.suspended.groups:
            return []
        if state.queues.have_quotas:
            return self._whole(list(state.suspended.groups))
        infos = (state.node_infos[name] for name in self._changed if name in state.node_infos)
        here = (id_ for info in infos for id_ in _not_shut_out(state, info))
        return self._whole(list(dict.fromkeys(here)))

    def that_would_move(self) -> list[Workload]:
        """Of those suspended for long, the oldest of each size."""
        state = self._state
        if not state.suspended.groups:
            return []
        if state.now >= self._look_ns:
            oldest: dict[tuple[Shape, int], str] = {}
            for job in sorted(self._whole(list(state.suspended.groups)), key=lambda j: j.number):
                if is_long_suspended(state, job):
                    oldest.setdefault((job.shape, job.job.nodes.min), job.id)
            self._long, self._look_ns = list(oldest.values()), state.now + LOOK_EVERY_NS
        return [job for job in self._whole(self._long) if is_long_suspended(state, job)]

    def end_cycle(self) -> None:
        state = self._state
        self._changed.clear()
        if self.moved_any:
            self._look_ns = 0
        # Whether a job has been suspended for long changes with no event to say so.
        young = state.last_suspended_ns + LONG_NS + LOOK_EVERY_NS > state.now
        wanted = self.moved_any or (young and state.suspended.groups)
        at_ns, self.moved_any = max(self._look_ns, state.now + 1) if wanted else NEVER, False
        state.set_alarm("suspended jobs", at_ns, schedules=True)

    def _whole(self, ids: list[str]) -> list[Workload]:
        state = self._state
        jobs = (state.workloads[id_] for id_ in ids if id_ in state.suspended.groups)
        return [job for job in jobs if not job.is_service and suspended_gang(state, job)]


def _not_shut_out(state: ClusterState, info: NodeInfo) -> list[str]:
    """The jobs suspended here, but for those that need all of a card that an online replica has."""
    suspended_here, served = [], set[int]()
    for each in info.allocations.values():
        if each.shape.sharing is Sharing.BURSTS:
            if STAGE_RESOURCES[each.stage].planned.gpu_memory:
                served.update(each.devices)
        elif each.stage in SUSPENDED:
            suspended_here.append(each)
    return [
        job.workload
        for job in suspended_here
        if served.isdisjoint(job.devices)
        or job.shape.gpu_memory_mib
        or job.shape.milli < WHOLE_GPU
        or state.workloads[job.workload].spec.tier == "online"
    ]


def suspended_gang(state: ClusterState, job: Workload) -> list[Allocation]:
    """All its members if all are suspended, and its owner has not paused it; else none."""
    suspended = state.suspended.groups.get(job.id, ())
    members = state.members(job.id) if suspended and not job.held else []
    return members if len(members) == len(suspended) else []


def is_long_suspended(state: ClusterState, job: Workload) -> bool:
    members = suspended_gang(state, job)
    return bool(members) and state.now >= members[0].since_ns + LONG_NS
