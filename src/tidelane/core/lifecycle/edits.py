"""Changing a job in place, so that it keeps its id, its age and the jobs that wait for it."""

from typing import Any

from msgspec.structs import replace

from tidelane.core.lifecycle.binding import withdraw_nominations
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.errors import Problem, Refused
from tidelane.model.records import Workload
from tidelane.model.specs.base import Spec
from tidelane.model.specs.parsing import revised
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.model.states import Stage
from tidelane.model.units import NEVER

TERMS = ("spec", "shape", "by_admin", "waived", "before_edits")
"""The fields of a record that change together, since they were admitted together."""
BEGIN = ("begin_ns", "not_before_ns")
_START_ANEW = "To start it anew, apply its spec with --replace."


def has_started(state: ClusterState, job: Workload) -> bool:
    return any(member.stage is not Stage.NOMINATED for member in state.members(job.id))


def spec_as_submitted(workload: Workload) -> WorkloadSpec:
    spec = revised(workload.spec, **workload.before_edits) if workload.before_edits else None
    return spec if isinstance(spec, WorkloadSpec) else workload.spec


def edits_between(first: Spec, last: Spec) -> dict[str, Any]:
    """The fields in which they differ, as the first has them."""
    was, now = first.written(), last.written()
    return {field: was.get(field) for field in was | now if was.get(field) != now.get(field)}


def check_edit_while_running(job: Workload, edited: Workload, admin: bool) -> None:
    if (edited.spec.queue, edited.shape) != (job.spec.queue, job.shape):
        message = f"{job.name} has started, so it stays in {job.spec.queue}. {_START_ANEW}"
        raise Refused(Problem(message, "queue"))
    # It may have been backfilled ahead of others on the promise of its limit.
    if not admin and (edited.time_limit_ns or NEVER) > (job.time_limit_ns or NEVER):
        message = f"{job.name} has started, so only an admin may give it more time. {_START_ANEW}"
        raise Refused(Problem(message, "max_duration"))


def put_edited(state: ClusterState, job: Workload, edited: Workload) -> None:
    state.needs_scheduling = True
    if not has_started(state, job):
        withdraw_nominations(state, job)
        state.put(edited)
        return
    state.put(replace(edited, begin_ns=job.begin_ns, not_before_ns=job.not_before_ns))
    if edited.time_limit_ns != job.time_limit_ns:
        _move_time_limit(state, job, edited.time_limit_ns)


def _move_time_limit(state: ClusterState, job: Workload, limit_ns: int | None) -> None:
    """The time that it has used counts. Without a limit so far, that is all since its start."""
    members = [m for m in state.members(job.id) if m.stage is not Stage.NOMINATED]
    for member in members:
        ticking = member.stage in (Stage.STARTING, Stage.RUNNING)
        if job.time_limit_ns is None:
            used_ns = state.now - members[0].started_ns
        else:
            used_ns = job.time_limit_ns - (
                member.ends_ns - state.now if ticking else member.left_ns
            )
        if limit_ns is None:
            state.put(replace(member, ends_ns=NEVER, left_ns=NEVER))
        elif ticking:
            state.put(replace(member, ends_ns=state.now + max(limit_ns - used_ns, 0)))
        else:
            state.put(replace(member, left_ns=max(limit_ns - used_ns, 0)))
