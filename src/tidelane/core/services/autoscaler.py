"""Bringing each service's replicas to its target, without dropping a request."""

from collections.abc import Collection

from msgspec.structs import replace

from tidelane.core.lifecycle.transitions import evict
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.services.replica_index import ReplicaIndexes
from tidelane.core.services.rollouts import (
    NOT_FOR_WANT_OF_GPUS,
    canary_percent,
    is_draining,
    is_stable,
    reconcile_rollout,
    resume_rollout,
)
from tidelane.core.services.sleep import put_to_rest, start_sleepers, wake
from tidelane.core.services.spread import Spread
from tidelane.core.services.targets import Target, can_sleep, claim_for_replica
from tidelane.core.state.cluster_state import MissingReplicas
from tidelane.core.state.pending import SCHEDULED, Cause, Outcome, priority_of
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import LEAVING, Stage
from tidelane.model.units import NEVER


class ReplicaAutoscaler:
    def __init__(self, scheduler: Scheduler) -> None:
        self._state, self._scheduler = scheduler.state, scheduler
        self._indexes, self._spread = ReplicaIndexes(self._state), Spread(self._state)
        self.targets: dict[str, Target] = {}

    def run(self) -> None:
        state = self._state
        for id_ in [id_ for id_ in state.services if id_ not in self.targets]:
            self.targets[id_] = Target(id_, self._indexes[id_])
            resume_rollout(state, state.workloads[id_])
        services = [state.workloads[id_] for id_ in state.services]
        if len(services) > 1:
            services.sort(key=self._turn_of, reverse=True)
        for service in services:
            target = self.targets[service.id]
            before, index = (target.awake, target.stable, target.total), target.index
            self._revise(service, target)
            target.stable = 0
            if service.rollout:
                service = reconcile_rollout(state, service, target)
            may_go_on = target.unmet and bool(state.changes or index.going_to_sleep.count)
            if may_go_on or index.changed or before != (target.awake, target.stable, target.total):
                changes = len(state.changes)
                self._scale(state.workloads[service.id], target)
                index.changed = False
                if service.rollout and len(state.changes) > changes:
                    state.set_alarm(f"rollout {service.id}", state.now + 1)
        if len(self.targets) > len(services):
            self._forget_ended()

    def _turn_of(self, service: Workload) -> tuple[object, ...]:
        below_minimum = self.targets[service.id].index.awake.count < service.service.replicas.min
        return priority_of(service), below_minimum, -service.number

    def _revise(self, service: Workload, target: Target) -> None:
        state, spec, id_ = self._state, service.service, service.id
        if forecast := state.forecasts.pop(id_, None):
            target.expect(forecast)
        demand, rise = state.demand.requests(id_), state.demand.rise(id_)
        target.revise(state.now, spec, demand / spec.concurrency, rise / spec.concurrency)
        state.set_alarm(f"scale {id_}", target.due_ns)

    def _forget_ended(self) -> None:
        state = self._state
        for id_ in [id_ for id_ in self.targets if id_ not in state.services]:
            del self.targets[id_], self._indexes.by_service[id_]
            state.demand.forget(id_)
            state.forecasts.pop(id_, None)
            state.missing_replicas.pop(id_, None)
            state.error_rates.forget(id_)
            state.set_alarm(f"scale {id_}", NEVER)
            state.set_alarm(f"rollout {id_}", NEVER)

    def _scale(self, service: Workload, target: Target) -> None:
        state, index = self._state, target.index
        is_spread = target.stable > 0 or self._fill_bare_domains(service, target)
        if index.awake.count < target.updated:
            wake(self._scheduler, service, index, target.updated - index.awake.count)
        outcome = SCHEDULED
        while self._missing(target) and not (service.not_before_ns or outcome.blocked):
            outcome = self._add_replica(service, target)
        if missing := self._missing(target):
            state.missing_replicas[service.id] = MissingReplicas(missing, outcome)
        else:
            state.missing_replicas.pop(service.id, None)
        if index.outgoing.count:
            self._retire(service, target, outcome.blocked if missing else None)
            target.stocked_for = 0
        elif not missing:
            self._keep_sleepers(service, target)
        if index.awake.count > target.updated:
            self._rest_surplus(service, target)
        target.unmet = (
            not is_spread or index.awake.count != target.updated or index.outgoing.count > 0
        )

    def _missing(self, target: Target) -> int:
        """One that is going to sleep will be awake again before a new one could be ready."""
        index, since_ns = target.index, self._state.now - target.index.start_ns
        if index.awake.count >= target.updated:
            return 0
        soon = sum(replica.since_ns > since_ns for replica in index.going_to_sleep.all())
        return max(target.updated - index.awake.count - soon, 0)

    def _add_replica(
        self, service: Workload, target: Target, excluded: Collection[str] = ()
    ) -> Outcome:
        state, changes = self._state, len(self._state.changes)
        claim = claim_for_replica(state.workloads[service.id], target.index)
        outcome = self._scheduler.try_schedule(claim._replace(excluded=excluded))
        if service.failures and any(
            isinstance(change.after, Allocation) and change.after.preempted_by == service.id
            for change in state.changes[changes:]
        ):
            state.put(replace(state.workloads[service.id], preempted=True))
        return outcome

    def _fill_bare_domains(self, service: Workload, target: Target) -> bool:
        """Returns whether every domain that should have a replica has one."""
        if not (bare := self._spread.bare_domains(service, target)):
            return True
        for nodes in bare:
            if nodes in self._spread.bare_domains(service, target):
                others = self._state.node_infos.keys() - nodes
                woken = wake(self._scheduler, service, target.index, 1, others)
                if not (woken or service.not_before_ns):
                    self._add_replica(service, target, others)
        return not self._spread.bare_domains(service, target)

    def _keep_sleepers(self, service: Workload, target: Target) -> None:
        state, index = self._state, target.index
        short = index.size < target.total and target.stocked_for != target.total
        # A new sleeper counts as awake at first, and would send back one that has victims leaving.
        if short and not (service.not_before_ns or state.nominated[service.id]):
            start_sleepers(self._scheduler, self._spread, service, target)
            target.stocked_for = target.total
        if (excess := min(index.size - target.total, index.asleep.count)) > 0:
            for sleeper in sorted(index.asleep.all(), key=lambda r: -r.rank)[:excess]:
                evict(state, sleeper, "no longer needed on standby")

    def _rest_surplus(self, service: Workload, target: Target) -> None:
        state, awake = self._state, target.index.awake
        kept = self._spread.one_in_each_domain(service, target)
        # A replica that is on its way to a bare site must not yet cost another site a ready one.
        moving = sum(state.allocations[id_].stage is not Stage.RUNNING for id_ in kept)
        if can_sleep(service.service):
            # Nor must a new sleeper, which cannot sleep until it has started.
            new = (Stage.NOMINATED, Stage.STARTING)
            moving = max(moving, sum(replica.stage in new for replica in awake.all()))
        if (surplus := awake.count - target.updated - moving) > 0:
            put_to_rest(state, service, target, surplus, kept)

    def _retire(self, service: Workload, target: Target, blocked: Cause | None) -> None:
        """Outgoing replicas serve until new ones are ready, unless those need their GPUs."""
        state, awake = self._state, target.index.awake.all()
        outgoing = sorted(
            target.index.outgoing.all(), key=lambda r: (not is_stable(state, service, r), r.rank)
        )
        ready = sum(replica.stage is Stage.RUNNING for replica in awake)
        # A canary needs an old replica beside it, even where one replica would do.
        kept = max(target.awake - ready, 1 if canary_percent(service) and target.awake else 0)
        serving = [replica for replica in outgoing if replica.stage is Stage.RUNNING][:kept]
        changing = len(awake) > ready or any(m.stage in LEAVING for m in state.members(service.id))
        if blocked and not changing and serving and len(serving) == len(outgoing):
            in_vain = service.rollout and blocked in NOT_FOR_WANT_OF_GPUS
            if not in_vain or is_draining(state, serving[-1]):
                serving.pop()
        for replica in outgoing:
            if replica not in serving:
                evict(state, replica, "replaced")
