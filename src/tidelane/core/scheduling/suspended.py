"""Which paused and offloaded jobs are worth a look in this cycle."""

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Allocation, Workload
from tidelane.model.shape import Shape
from tidelane.model.states import SUSPENDED, Stage
from tidelane.model.units import HOUR, MINUTE, NEVER

LONG_NS = 15 * MINUTE
"""After this, a suspended job gives up its place if there is room elsewhere."""
PATIENCE_PER_LOSS = 10
MAX_PATIENCE_NS = 6 * HOUR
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
        here = (a.workload for i in infos for a in i.allocations.values() if a.stage in SUSPENDED)
        jobs = self._whole(list(dict.fromkeys(here)))
        return [job for job in jobs if not _is_kept_out(state, job)]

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


def _is_kept_out(state: ClusterState, job: Workload) -> bool:
    """By online work that leaves it too little of a card. It is why most resumptions would fail."""
    if job.spec.tier == "online":
        return False
    for member in state.members(job.id):
        info, devices = state.node_infos[member.node], set(member.devices)
        for other in info.allocations.values():
            if other.stage is not Stage.RUNNING or devices.isdisjoint(other.devices):
                continue
            if state.workloads[other.workload].spec.tier == "online":
                shared = min(devices.intersection(other.devices))
                card_mib = info.node.hardware.devices[shared].memory_mib
                claims_mib = (each.shape.share_of(card_mib)[1] for each in (member, other))
                if member.stage is Stage.OFFLOADED and sum(claims_mib) > card_mib:
                    return True
    return False


def suspended_gang(state: ClusterState, job: Workload) -> list[Allocation]:
    """All its members if all are suspended, and its owner has not paused it; else none."""
    suspended = state.suspended.groups.get(job.id, ())
    members = state.members(job.id) if suspended and not job.held else []
    return members if len(members) == len(suspended) else []


def is_long_suspended(state: ClusterState, job: Workload) -> bool:
    members = suspended_gang(state, job)
    if not members:
        return False
    # A move loses its unsaved work, and gains nothing if another job would use the room.
    unsaved_ns = members[0].unsaved_ns(members[0].since_ns) if state.pending else 0
    patience_ns = min(LONG_NS + PATIENCE_PER_LOSS * unsaved_ns, MAX_PATIENCE_NS)
    return state.now >= members[0].since_ns + patience_ns
