"""Taking an update through its canary steps, and rolling it back if it fails.

A rollout ends one `pause` after the last old replica has been replaced. Until then it fails when
its replicas keep failing, when its progress deadline passes, or when its requests fail more often
than those of the stable revision.
"""

from math import ceil

from msgspec.structs import replace

from tidelane.core.lifecycle.transitions import evict
from tidelane.core.preemption.claim import USUAL, Claim, Grounds
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.services.revisions import roll_back
from tidelane.core.services.targets import Target
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import Cause
from tidelane.model.records import Allocation, Rollout, Workload
from tidelane.model.states import LEAVING, Stage
from tidelane.model.units import NEVER, roughly

MAX_FAILED_REPLICAS = 3
MIN_ERRORS = 5
"""Fewer failed requests than this say nothing of a revision."""
NOT_FOR_WANT_OF_GPUS = (Cause.UNSCHEDULABLE, Cause.ADMISSION_HOLD, Cause.DATA)
"""Stopping an old replica would not let a new one start."""


def reconcile_rollout(state: ClusterState, service: Workload, target: Target) -> Workload:
    """Also tells the target how many of its replicas are to stay on the stable revision."""
    assert service.rollout
    strategy = service.service.rollout
    rollout = _with_progress(state, service, service.rollout, target)
    _discard_common_errors(state, service, rollout, target)
    halted = rollout.failure if rollout.step < len(strategy.canary) else ""
    failure = halted or _failure(state, service, rollout, target)
    if failure and strategy.auto_rollback:
        roll_back(state, service, rollout.stable, failure)
        state.error_rates.keep_only(service.id, rollout.stable)
        target.stocked_for = 0
    elif failure:
        state.put(replace(service, rollout=replace(rollout, failure=failure)))
    elif state.now < rollout.paused_until_ns:
        state.put(replace(service, rollout=replace(rollout, failure="")))
    elif rollout.step < len(strategy.canary):
        step = rollout.step + 1
        rollout = replace(rollout, step=step, paused_until_ns=NEVER, progressed_ns=state.now)
        state.put(replace(service, rollout=rollout))
    else:
        state.put(replace(service, rollout=None))
        state.error_rates.keep_only(service.id, service.version)
    service = state.workloads[service.id]
    if service.not_before_ns:
        target.stocked_for = 0  # A standby replica that failed is tried again.
    target.stable = _stable_count(state, service, target)
    state.set_alarm(f"rollout {service.id}", NEVER if failure else _due_ns(state, service))
    return service


def resume_rollout(state: ClusterState, service: Workload) -> None:
    """Nobody watched it while the server was down, so its pause and deadline begin anew."""
    if (rollout := service.rollout) and not rollout.failure:
        if rollout.paused_until_ns != NEVER:
            rollout = replace(rollout, paused_until_ns=state.now + service.service.rollout.pause)
        state.put(replace(service, rollout=replace(rollout, progressed_ns=state.now)))


def canary_percent(service: Workload) -> int | None:
    steps, rollout = service.service.rollout.canary, service.rollout
    return round(steps[rollout.step] * 100) if rollout and rollout.step < len(steps) else None


def traffic_weights(service: Workload) -> dict[int, int]:
    """The percentage of requests for each version. Others get only what these cannot take."""
    if service.rollout and (percent := canary_percent(service)):
        return {service.version: percent, service.rollout.stable: 100 - percent}
    return {} if service.rejected_version is None else {service.version: 100}


def is_stable(state: ClusterState, service: Workload, replica: Allocation) -> bool:
    """Whether it is of the revision that a rollout would go back to, and can go on serving."""
    if not service.rollout or replica.version != service.rollout.stable:
        return False
    return replica.stage is Stage.RUNNING and not is_draining(state, replica)


def is_draining(state: ClusterState, replica: Allocation) -> bool:
    return any(state.nodes[member.node].draining for member in state.gang(replica))


def must_cause_gap(scheduler: Scheduler, service: Workload) -> bool:
    """Whether no new replica can start while even one old replica serves. It changes nothing."""
    state = scheduler.state
    old = [r for r in state.members(service.id) if not r.member and r.stage not in LEAVING]
    if not (serving := [replica for replica in old if replica.stage is Stage.RUNNING]):
        return False
    if any(replica.version == service.version for replica in serving):
        return False
    mark, last, size = state.mark(), serving[0], service.spec.nodes.min
    for replica in old:
        if replica is not last:
            evict(state, replica, "replaced")
    essential = service.service.replicas.min > 0
    grounds = USUAL | Grounds.EXTRAS if essential else USUAL
    outcome = scheduler.try_schedule(Claim(service, size, grounds, essential=essential))
    state.roll_back(mark)
    return outcome.blocked not in (None, *NOT_FOR_WANT_OF_GPUS)


def _stable_count(state: ClusterState, service: Workload, target: Target) -> int:
    """Only replicas that run are kept: demand beyond them starts the new revision."""
    if (percent := canary_percent(service)) is None:
        return 0
    serving = sum(is_stable(state, service, replica) for replica in target.index.outgoing.all())
    return min(serving, target.awake - ceil(target.awake * percent / 100))


def _with_progress(
    state: ClusterState, service: Workload, rollout: Rollout, target: Target
) -> Rollout:
    strategy, index = service.service.rollout, target.index
    old, new = index.outgoing.all(), index.awake.all()
    if canary_percent(service) and not any(is_stable(state, service, r) for r in old):
        rollout = replace(rollout, step=len(strategy.canary), paused_until_ns=NEVER)
    ready = _ready(target)
    progress = ready + index.size - sum(replica.stage is Stage.NOMINATED for replica in new)
    if rollout.step < len(strategy.canary):
        step_is_done = ready >= max(target.awake - _stable_count(state, service, target), 1)
    else:
        step_is_done = ready > 0 and all(replica.version == service.version for replica in old)
    if step_is_done and rollout.paused_until_ns == NEVER:
        rollout = replace(rollout, paused_until_ns=state.now + strategy.pause)
    elif not ready and rollout.paused_until_ns <= state.now and target.awake:
        rollout = replace(rollout, paused_until_ns=NEVER, progressed_ns=state.now)
    # The deadline stands still while no replica is wanted, its data is being fetched, or an old one
    # finishes its requests.
    members = state.members(service.id)
    draining = any(each.stage in LEAVING and each.version != service.version for each in members)
    starting = any(replica.stage is Stage.STARTING for replica in new)
    idle = not (target.awake or new or service.note)
    waiting = draining or any(map(state.data.is_moving, state.data.fetching(service)))
    if idle or (waiting and not starting and not rollout.failures):
        rollout = replace(rollout, progressed_ns=NEVER)
    elif progress > rollout.progress or rollout.progressed_ns == NEVER:
        rollout = replace(rollout, progressed_ns=state.now)
    return replace(rollout, progress=max(progress, rollout.progress))


def _discard_common_errors(
    state: ClusterState, service: Workload, rollout: Rollout, target: Target
) -> None:
    """Errors that a canary shares with the replicas beside it are the fault of the requests."""
    rates, allowed = state.error_rates, service.service.rollout.max_error_increase
    new, old = (rates.compared(service.id, each) for each in (service.version, rollout.stable))
    in_canary = canary_percent(service) is not None
    common = in_canary and new.errors >= MIN_ERRORS and allowed < new.rate <= old.rate + allowed
    if common or not (new.answers or _ready(target)):
        rates.restart_comparison(service.id)


def _failure(state: ClusterState, service: Workload, rollout: Rollout, target: Target) -> str:
    # A few failures among many good replicas speak against their nodes, not the revision.
    if service.note and rollout.failures >= max(MAX_FAILED_REPLICAS, _ready(target) + 1):
        return f"its replicas failed {rollout.failures} times; {service.note}"
    if rollout.paused_until_ns == NEVER and state.now >= _deadline_ns(service, rollout):
        waited = roughly(_deadline_ns(service, rollout) - rollout.progressed_ns)
        cause = "there is no place for a new replica" if not target.index.size else ""
        cause = (
            service.note
            or state.data.failure_of(service.spec.data)
            or cause
            or "its replicas are not all ready"
        )
        return f"it made no progress for {waited}; {cause}"
    new = state.error_rates.compared(service.id, service.version)
    before = max(rollout.stable_error_rate, state.error_rates.of(service.id, rollout.stable).rate)
    if new.errors >= MIN_ERRORS and new.rate > before + service.service.rollout.max_error_increase:
        return f"it failed {new.rate:.0%} of its requests, against {before:.0%} before"
    return ""


def _ready(target: Target) -> int:
    """One that sleeps has been ready."""
    new = (Stage.NOMINATED, Stage.STARTING)
    return target.index.size - sum(replica.stage in new for replica in target.index.awake.all())


def _deadline_ns(service: Workload, rollout: Rollout) -> int:
    spec = service.service
    return min(
        rollout.progressed_ns + (spec.rollout.progress_deadline or spec.start_timeout), NEVER
    )


def _due_ns(state: ClusterState, service: Workload) -> int:
    if not (rollout := service.rollout):
        return NEVER
    paused = rollout.paused_until_ns != NEVER
    return max(rollout.paused_until_ns if paused else _deadline_ns(service, rollout), state.now + 1)
