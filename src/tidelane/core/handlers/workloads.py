"""What owners and admins do to workloads."""

from msgspec.structs import replace

from tidelane.core.lifecycle.arrays import begin_sweep
from tidelane.core.lifecycle.holds import set_held
from tidelane.core.lifecycle.notifications import record_undelivered
from tidelane.core.lifecycle.submission import cancel, find, is_active
from tidelane.core.lifecycle.transitions import kill
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.errors import Refused
from tidelane.model.events import (
    Cancel,
    CancelMany,
    NotificationDone,
    SetAdmissionHolds,
    SetHeld,
    SetRestoring,
    TokensRevoked,
)
from tidelane.model.hosting import VIRTUAL_MACHINE_LABEL
from tidelane.model.records import RESTORE_HOLD, AdmissionHold, JobArray, Notification, Workload


def on_cancel(event: Cancel, state: ClusterState) -> None:
    if found := find(state, event.workload):
        cancel(state, found, event.reason)
        for workload in state.placed_jobs(found.id) if event.force else ():
            cancel(state, workload, event.reason)  # Ahead of its array's sweep.
            for member in state.members(workload.id):
                kill(state, member)


def on_cancel_many(event: CancelMany, state: ClusterState) -> None:
    for id_ in event.workloads:
        on_cancel(Cancel(id_, event.reason, event.force), state)


def on_tokens_revoked(event: TokensRevoked, state: ClusterState) -> None:
    """Only scripts and schedules act in their owner's name, so only they are marked."""

    def acts(job: Workload) -> bool:
        own = job.owner == event.user and not job.is_service and job.finished_ns is None
        return own and bool(job.job.slurm or job.job.cron)

    for job in [job for job in state.workloads.values() if not job.array and acts(job)]:
        state.put(replace(job, revoked=True))
    for array in [array for array in state.arrays.values() if acts(array.template)]:
        state.put(replace(array, template=replace(array.template, revoked=True)))


def on_set_held(event: SetHeld, state: ClusterState) -> None:
    found = find(state, event.workload)
    if found is None or not is_active(found):
        raise Refused("it has ended, so it cannot be paused or resumed.")
    if isinstance(found, JobArray):
        begin_sweep(state, found, replace(found.template, held=event.held), "held")
    elif found.is_service:
        raise Refused('only jobs can be paused. To rest a service, apply it with "replicas: 0".')
    elif VIRTUAL_MACHINE_LABEL in found.spec.labels:
        raise Refused('it is a virtual machine. Pause it with "virtctl pause vm".')
    elif state.is_unswept(found):
        raise Refused("a change to its whole array has yet to reach it. Try again in a moment.")
    else:
        set_held(state, found, event.held)


def on_notification_done(event: NotificationDone, state: ClusterState) -> None:
    if notification := state.table(Notification).get(event.notification):
        state.drop(notification)
        if event.failure:
            record_undelivered(state, notification, event.failure)


def on_set_admission_holds(event: SetAdmissionHolds, state: ClusterState) -> None:
    for lifted in [e for e in state.table(AdmissionHold).values() if e not in event.holds]:
        if lifted.id != RESTORE_HOLD.id:
            state.drop(lifted)
    for hold in event.holds:
        state.put(hold)


def on_set_restoring(event: SetRestoring, state: ClusterState) -> None:
    if event.restoring:
        state.put(RESTORE_HOLD)
    elif hold := state.holds.get(RESTORE_HOLD.id):
        state.drop(hold)
