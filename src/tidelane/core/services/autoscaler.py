"""Bringing each service's replicas to its target, without dropping a request."""

from tidelane.core.lifecycle.transitions import evict
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.services.colocation import Colocation
from tidelane.core.services.rebalancing import Rebalancer, smallest_waiting_job
from tidelane.core.services.replica_index import ReplicaIndexes
from tidelane.core.services.rollouts import (
    NOT_FOR_WANT_OF_GPUS,
    canary_percent,
    is_draining,
    is_stable,
    reconcile_rollout,
    resume_rollout,
)
from tidelane.core.services.scale_up import ScaleUp
from tidelane.core.services.shortage import is_short
from tidelane.core.services.sleep import finish_moves, put_to_rest
from tidelane.core.services.spread import Spread
from tidelane.core.services.standby import (
    is_blocked,
    replace_blocked_sleepers,
    start_sleepers,
    thin_out_sleepers,
)
from tidelane.core.services.targets import Target, can_sleep
from tidelane.core.state.cluster_state import MissingReplicas
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import Cause, priority_of
from tidelane.model.records import Workload
from tidelane.model.states import LEAVING, Stage
from tidelane.model.units import MINUTE, NEVER, SECOND

LOOK_EVERY_NS = 20 * SECOND
"""For what changes slowly: the loads of shared cards, and where replicas had better be."""
KEEP_LOOKING_NS = 15 * MINUTE
"""After the last step that was for something else."""


class ReplicaAutoscaler:
    """A step costs only as much as the services that have news."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._state, self._scheduler = scheduler.state, scheduler
        self._indexes, self._spread = ReplicaIndexes(self._state), Spread(self._state)
        self.targets: dict[str, Target] = {}
        self._colocation = Colocation(self._state, self.targets)
        self._scale_up = ScaleUp(scheduler, self.targets, self._colocation, self._spread)
        self._rebalancer = Rebalancer(scheduler, self.targets, self._colocation)
        self._unsettled: dict[str, None] = {}
        """Services that wait for room or are being updated, and so look again at every change."""
        self._due_ns, self._look_ns, self._news_ns = NEVER, 0, 0
        self._gathering = False
        """Whether replicas are making way for a job, so that none stays warm for nothing."""

    def run(self) -> None:
        state, changed = self._state, self._indexes.changed
        if self.targets.keys() != state.services.keys():
            self._follow_services()
        self._revise_targets()
        if state.now < self._look_ns:
            looks_again, self._news_ns = bool(self.targets), state.now
        else:
            looks_again = self._rebalance() and state.now < self._news_ns + KEEP_LOOKING_NS
        # One that loses a replica to another has its turn in this step too.
        done = set[str]()
        while waiting := [id_ for id_ in changed | self._unsettled if id_ not in done]:
            done.update(waiting)
            services = [state.workloads[id_] for id_ in waiting if id_ in self.targets]
            for service in sorted(services, key=self._turn_of, reverse=True):
                self._reconcile(state.workloads[service.id])
        # With no change made, what is left comes from attempts that were rolled back.
        for id_ in [id_ for id_ in changed if id_ not in self.targets or not state.changes]:
            del changed[id_]
        due_ns = min(self._due_ns, self._look_ns) if looks_again else self._due_ns
        state.set_alarm("replicas", state.now + 1 if changed else due_ns)

    def _revise_targets(self) -> None:
        state = self._state
        news = [*state.demand.changed, *state.forecasts, *self._indexes.changed]
        if is_due := state.now >= self._due_ns:
            news += (id_ for id_, target in self.targets.items() if target.due_ns <= state.now)
        for id_ in dict.fromkeys(news):
            if target := self.targets.get(id_):
                self._revise(state.workloads[id_], target)
        state.demand.changed.clear()
        if is_due:
            self._due_ns = min((target.due_ns for target in self.targets.values()), default=NEVER)

    def _revise(self, service: Workload, target: Target) -> None:
        state, spec, id_ = self._state, service.service, service.id
        before, in_use = (target.awake, target.total, is_short(target)), target.in_use
        if forecast := state.forecasts.pop(id_, None):
            target.expect(forecast)
            if not self._shares_a_card(target):
                self._restock_if_blocked(service, target)
        demand, rise = state.demand.requests(id_), state.demand.rise(id_)
        target.revise(state.now, spec, demand / spec.concurrency, rise / spec.concurrency)
        self._due_ns = min(self._due_ns, target.due_ns)
        if forecast or before != (target.awake, target.total, is_short(target)):
            self._indexes.changed[id_] = None
        if state.missing_replicas and (target.in_use < in_use or target.awake < before[0]):
            # What it no longer needs may be what another is short of.
            self._indexes.changed |= dict.fromkeys(state.missing_replicas)

    def _rebalance(self) -> bool:
        """Returns whether time alone may give it more to do."""
        if not self.targets:
            return False
        state = self._state
        # A service that is alone keeps to few nodes by the order in which it wakes and rests.
        smallest_job = smallest_waiting_job(state, self._nodes()) if len(self.targets) > 1 else 0
        self._look_ns = state.now + LOOK_EVERY_NS
        are_shared = self._rebalancer.part_busy_cards()
        self._gathering = self._rebalancer.consolidate(smallest_job)
        if smallest_job:
            thin_out_sleepers(state, self.targets, smallest_job)
        for id_, target in self.targets.items():
            if target.index.awake.count > target.updated:
                if target.index.awake.count > target.lingering(state.now) or not all(
                    map(self._colocation.costs_nothing, target.index.awake.all())
                ):
                    self._indexes.changed[id_] = None
            elif not target.index.awake.count:
                self._restock_if_blocked(state.workloads[id_], target)
        return are_shared or self._gathering

    def _nodes(self) -> list[NodeInfo]:
        """Those that have a replica, awake or asleep."""
        indexes = [target.index for target in self.targets.values()]
        names = {name for each in indexes for name in (*each.awake.on, *each.asleep.on)}
        return [self._state.node_infos[name] for name in names]

    def _restock_if_blocked(self, service: Workload, target: Target) -> None:
        if replace_blocked_sleepers(self._state, service, target):
            target.stocked_for = 0

    def _reconcile(self, service: Workload) -> None:
        state, id_, changed = self._state, service.id, self._indexes.changed
        target = self.targets[id_]
        if target.due_ns <= state.now:
            self._revise(service, target)
        stable, target.stable = target.stable, 0
        if service.rollout:
            service = reconcile_rollout(state, service, target)
        may_go_on = target.unmet and bool(state.changes or target.index.going_to_sleep.count)
        if may_go_on or id_ in changed or stable != target.stable:
            changes = len(state.changes)
            self._scale(state.workloads[id_], target)
            changed.pop(id_, None)
            if service.rollout and len(state.changes) > changes:
                state.set_alarm(f"rollout {id_}", state.now + 1)
        if target.unmet or service.rollout:
            self._unsettled[id_] = None
        else:
            self._unsettled.pop(id_, None)

    def _turn_of(self, service: Workload) -> tuple[object, ...]:
        """After the minimums, room goes to the service that holds least beyond its own."""
        extras = self.targets[service.id].index.awake.count - service.service.replicas.min
        held = max(extras, 0) * service.gang_milli
        return priority_of(service), extras < 0, -held, -service.number

    def _follow_services(self) -> None:
        state = self._state
        for id_ in [id_ for id_ in state.services if id_ not in self.targets]:
            self.targets[id_] = Target(id_, self._indexes[id_])
            resume_rollout(state, state.workloads[id_])
        for id_ in [id_ for id_ in self.targets if id_ not in state.services]:
            del self.targets[id_], self._indexes.by_service[id_]
            self._unsettled.pop(id_, None)
            state.demand.forget(id_)
            state.forecasts.pop(id_, None)
            state.missing_replicas.pop(id_, None)
            state.error_rates.forget(id_)
            state.set_alarm(f"rollout {id_}", NEVER)
            self._due_ns = state.now

    def _scale(self, service: Workload, target: Target) -> None:
        state, index = self._state, target.index
        if target.moves:
            finish_moves(state, self.targets, service)
        is_spread = target.stable > 0 or self._scale_up.fill_bare_domains(service, target)
        outcome = self._scale_up.add_replicas(service, target)
        if missing := self._scale_up.missing(target):
            state.missing_replicas[service.id] = MissingReplicas(missing, outcome)
        else:
            state.missing_replicas.pop(service.id, None)
        if index.outgoing.count:
            self._retire(service, target, outcome.blocked if missing else None)
            target.stocked_for = 0
        elif not missing:
            self._keep_sleepers(service, target)
        lingering = 0
        if index.awake.count > target.updated:
            lingering = self._rest_surplus(service, target)
        is_met = target.updated <= index.awake.count <= target.updated + lingering
        target.unmet = not (is_spread and is_met) or index.outgoing.count > 0

    def _keep_sleepers(self, service: Workload, target: Target) -> None:
        state, index = self._state, target.index
        total = target.total
        if self._shares_a_card(target):
            total = min(total, index.awake.count + 1)  # It can grow on shared cards.
        short = index.size < total and target.stocked_for != target.total
        # A new sleeper counts as awake at first, and would send back one that has victims leaving.
        if short and not (service.not_before_ns or state.nominated[service.id]):
            start_sleepers(self._scheduler, self._spread, service, index, total)
            target.stocked_for = target.total
        if (excess := min(index.size - len(target.moves) - total, index.asleep.count)) > 0:
            sleepers = sorted(index.asleep.all(), key=lambda r: (not is_blocked(state, r), -r.rank))
            for sleeper in sleepers[:excess]:
                evict(state, sleeper, "no longer needed on standby")

    def _rest_surplus(self, service: Workload, target: Target) -> int:
        """Returns how many stay awake by choice: those being moved, and those that linger."""
        state, awake = self._state, target.index.awake
        kept = self._spread.one_in_each_domain(service, target)
        # A replica that is on its way to a bare site must not yet cost another site a ready one.
        moving = sum(state.allocations[id_].stage is not Stage.RUNNING for id_ in kept)
        if can_sleep(service.service):
            # Nor must a new sleeper, which cannot sleep until it has started.
            new = (Stage.NOMINATED, Stage.STARTING)
            moving = max(moving, sum(replica.stage in new for replica in awake.all()))
        kept |= {*target.moves, *target.moves.values()}
        staying, moving = target.updated, max(moving, len(target.moves))
        if self._colocation.applies_to(service):
            shared = {r.id for r in awake.all() if self._colocation.costs_nothing(r)}
            shared -= target.moves.keys()
            if not (staying or shared) and self._colocation.has_place_for(service):
                staying = 1  # It is moved there when its own card is wanted.
            staying = max(staying, min(len(shared), target.lingering(state.now) - target.stable))
            kept |= shared if len(shared) <= staying else set()
        if (surplus := awake.count - staying - moving) > 0:
            keep_warm = not (self._gathering or self._shares_a_card(target))
            put_to_rest(state, self.targets, service, surplus, kept, keep_warm)
        return staying - target.updated + len(target.moves)

    def _shares_a_card(self, target: Target) -> bool:
        return len(self.targets) > 1 and any(
            map(self._colocation.is_shared, target.index.awake.all())
        )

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
            if serving[-1].displaced:  # It has until its deadline, unless it holds the quota.
                serving = serving[:-1] if blocked is Cause.QUOTA else serving
            elif not in_vain or is_draining(state, serving[-1]):
                serving.pop()
        for replica in outgoing:
            if replica not in serving:
                evict(state, replica, "replaced")
