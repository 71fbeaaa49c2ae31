"""Jobs on a schedule. The end of each run submits the next, so no two runs overlap."""

from hashlib import sha256

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason, TimelineEvent
from tidelane.model.records import JobArray, Submitted, Workload, id_for, template_of
from tidelane.model.states import WorkloadState

UNREVIEWED = "waits to be checked against grants and policies"


def submit_next_run(state: ClusterState, ended: Submitted) -> None:
    last = template_of(ended)
    if last.is_service or not last.job.cron or _was_cancelled(ended):
        return
    if not last.ad_hoc and _was_applied_again(state, last):
        return
    result = ended.result if isinstance(ended, JobArray) else ended
    assert result
    begin_ns = last.job.next_run_ns(state.now)
    run = Workload(
        id=id_for(last.spec, sha256(last.id.encode()).hexdigest()),
        name=last.name,
        owner=last.owner,
        spec=last.spec,
        shape=last.shape,
        number=state.last_number + 1,
        submitted_ns=state.now,
        by_admin=last.by_admin,
        groups=last.groups,
        waived=last.waived,
        revoked=last.revoked,
        refusal=UNREVIEWED,
        ad_hoc=last.ad_hoc,
        before_edits=last.before_edits,
        on_hold=last.on_hold,
        admin_hold=last.admin_hold,
        begin_ns=begin_ns,
        not_before_ns=begin_ns,
        note=f"its last run was {last.id}, which ended as {result.outcome}",
    )
    if isinstance(ended, JobArray):
        state.put(JobArray(run.id, run, ended.size))
    else:
        state.put(run)
        state.timeline.append(TimelineEvent(state.now, EventReason.SUBMITTED, run.id, run.name))


def _was_cancelled(ended: Submitted) -> bool:
    """`scancel --me` cancels an array's jobs one by one."""
    each = isinstance(ended, JobArray) and ended.outcomes.keys() == {WorkloadState.CANCELLED}
    return each or template_of(ended).outcome is WorkloadState.CANCELLED


def _was_applied_again(state: ClusterState, job: Workload) -> bool:
    """While it was stopping. The schedule then goes on with that spec alone."""
    namesakes = filter(None, map(state.submitted, state.by_name[job.owner, job.name]))
    return any(w.number > job.number and not w.ad_hoc for w in map(template_of, namesakes))
