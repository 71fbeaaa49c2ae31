"""Not displacing work for a job that would lose the room before it could use it.

Rights are not transitive. A job may displace one of its own queue that the guarantee shields from
everyone else, and then be larger than the guarantee and open to reclaim itself.
"""

from collections.abc import Iterator

from tidelane.core.preemption.policy import PreemptionPolicy, Returning
from tidelane.core.quota.limits import admission_hold_on
from tidelane.core.scheduling.attempt import recall, start_by
from tidelane.core.scheduling.suspended import parked_members
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Workload

RIVALS_TRIED = 8


def secure(state: ClusterState, job: Workload) -> bool:
    """Keep the room just promised to a job from later turns, unless a waiting one can take it."""
    state.secured.discard(job.id)
    if not _would_be_ousted(state, job):
        state.secured.add(job.id)
    return job.id in state.secured


def _would_be_ousted(state: ClusterState, job: Workload) -> bool:
    members = state.members(job.id)
    rivals = [rights for rights in _claims(state) if any(map(rights.over, members))]
    for rights in rivals[:RIVALS_TRIED]:
        rival, mark = rights.claimant, state.mark()
        if parked := parked_members(state, rival):
            recall(state, parked)
        elif not admission_hold_on(state, rival):
            start_by(rights, range(rival.job.nodes.min))
        ousted = not state.nominated[job.id]
        state.roll_back(mark)
        if ousted:
            return True
    return False


def _claims(state: ClusterState) -> Iterator[PreemptionPolicy]:
    for line in state.pending.lines.values():
        yield PreemptionPolicy(state, state.workloads[line[0][1]])
    for id_ in state.suspended.groups:
        if id_ not in state.services and parked_members(state, job := state.workloads[id_]):
            yield Returning(state, job)
