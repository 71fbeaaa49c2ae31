"""Scaling all pools in one decision, after the scheduling cycle has placed what fits."""

from msgspec.structs import replace

from tidelane.core.provisioning.advance_reservations import chosen_nodes
from tidelane.core.provisioning.consolidation import Consolidation
from tidelane.core.provisioning.dry_run import DryRun
from tidelane.core.provisioning.growth import Growth
from tidelane.core.provisioning.lifecycle import return_emptied
from tidelane.core.provisioning.scale_down import (
    can_move_replicas,
    expiring,
    find_surplus,
    in_service,
    prepaid_in_hand,
    stable_surplus,
)
from tidelane.core.provisioning.scale_up import ScaleUp
from tidelane.core.provisioning.termination import above_limit, close
from tidelane.core.provisioning.unschedulable import needs
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.scheduling.migration import Migrations
from tidelane.core.services.autoscaler import ReplicaAutoscaler
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pools import Pool, Pools
from tidelane.model.fleet import MachineStage
from tidelane.model.records import Allocation, Node
from tidelane.model.states import ClosedBy
from tidelane.model.units import MILLISECOND, MINUTE, NEVER, SECOND

REVIEW_NS = 30 * SECOND
"""Forecasts and ageing checkpoints change the answer without changing a record."""
CHECKPOINT_REVIEW_NS = 4 * MINUTE
UNTHROTTLED_TRIES = 200
DELAY_PER_TRY_NS = MILLISECOND


class PoolAutoscaler:
    def __init__(
        self, scheduler: Scheduler, migrations: Migrations, services: ReplicaAutoscaler
    ) -> None:
        self._state, self._scheduler, self._migrations = scheduler.state, scheduler, migrations
        self._growth = Growth(self._state, services.targets)
        self._consolidation = Consolidation(self._state)
        self._last_ns = self._not_before_ns = 0
        self._due_ns = NEVER

    def run(self) -> None:
        state, pools = self._state, self._state.pools
        if not any(pool.spec.elastic for pool in pools.by_name.values()):
            return
        if saved := _checkpoints(state):
            self._consolidation.move(DryRun(self._scheduler, self._migrations), saved)
        if saved and len(saved) == len(state.changes) and not pools.stale:
            # Checkpoints alone are frequent and change little, so they wait for a later review.
            self._due_ns = min(self._due_ns, self._last_ns + CHECKPOINT_REVIEW_NS)
            if state.now < self._due_ns:
                state.set_alarm("pools", max(self._not_before_ns, self._due_ns))
                return
        elif state.changes:
            self._due_ns = min(self._due_ns, _review_ns(state, pools, self._last_ns))
        pools.stale |= state.now >= min(self._due_ns, self._last_ns + REVIEW_NS)
        if pools.stale and state.now >= self._not_before_ns:
            changes, dry_run = len(state.changes), DryRun(self._scheduler, self._migrations)
            self._due_ns = _plan_capacity(dry_run, self._growth, self._consolidation)
            # A large dry run is followed by a delay, which bounds its share of the time.
            work = dry_run.tries + len(pools.machines) // 4
            self._not_before_ns = state.now + (
                work * DELAY_PER_TRY_NS if work > UNTHROTTLED_TRIES else 0
            )
            self._last_ns, pools.stale = state.now, False
            if any(isinstance(change.record, Node) for change in state.changes[changes:]):
                self._due_ns = state.now + 1  # Replicas are to move, which a step decides.
            if len(state.changes) > changes:
                return_emptied(state, pools)
        state.set_alarm("pools", max(self._not_before_ns, 0 if pools.stale else self._due_ns))


def _checkpoints(state: ClusterState) -> list[tuple[Allocation, int]]:
    """Those that have reported one in this step, each with the time of its last."""
    return [
        (after, before.saved_ns)
        for change in state.changes
        if type(after := change.after) is Allocation and type(before := change.before) is Allocation
        if after.saved_ns > before.saved_ns and after.stage is before.stage
    ]


def _review_ns(state: ClusterState, pools: Pools, last_ns: int) -> int:
    """Replicas come and go all the time. While they all fit, that can wait for a review."""
    for change in state.changes:
        record = change.record
        owner = record.workload if isinstance(record, Allocation) else record.id
        if state.missing_replicas or state.pending or owner not in state.services:
            return state.now
    return last_ns + min(REVIEW_NS, *(pool.spec.idle_timeout for pool in pools.by_name.values()))


def _plan_capacity(dry_run: DryRun, growth: Growth, consolidation: Consolidation) -> int:
    """Returns when to look again."""
    state, pools = dry_run.state, dry_run.pools
    elastic = [pool for pool in pools.by_name.values() if pool.spec.elastic]
    mark, untried = state.mark(), dict(state.pending.untried)
    scale_up = ScaleUp(dry_run)
    dry_run.add_upcoming_nodes()
    ending, renewal_ns = expiring(state, pools)
    for machine in ending:
        state.put(state.nodes[machine.id].cordoned(ClosedBy.RETURNING))
    if pools.machines or scale_up.can_add_nodes():
        for need in needs(state, growth, max(pool.spec.lead_time for pool in elastic)):
            scale_up.provide(need)
    passed_over = {alike.head.id for alike in state.pending.classes.values() if alike.key.data}
    consolidation.look_ahead(dry_run, scale_up)
    surplus = find_surplus(dry_run, scale_up)
    state.roll_back(mark)
    surplus = stable_surplus(state, pools, surplus) - chosen_nodes(state)
    surplus -= consolidation.destinations
    surplus -= prepaid_in_hand(pools, surplus)
    replaceable = [machine for machine in ending if can_move_replicas(dry_run, machine)]
    state.pending.untried = untried

    if passed_over - pools.passed_over:
        state.set_alarm("fetching ahead", state.now + 1, schedules=True)
    pools.awaited, pools.passed_over = scale_up.awaited, passed_over
    for machine in scale_up.wanted.values():
        state.put(machine)
    for machine in replaceable:
        close(state, machine, "replaced before its loan ends", evict=False)
    consolidation.fetch_ahead()
    due = [scale_up.again_ns, renewal_ns, consolidation.due_ns]
    due += (_scale_down(state, pools, pool, surplus) for pool in elastic)
    due += (s.until_ns for p in elastic for s in p.backoffs.values() if s.until_ns > state.now)
    return min(due)


def _scale_down(state: ClusterState, pools: Pools, pool: Pool, surplus: set[str]) -> int:
    """Start or stop each machine's idle timer, and close those whose timer has run out."""
    if len(in_service(pools, pool)) > (max_nodes := pool.spec.nodes.max):
        for machine in above_limit(state, pools.machines_of(pool.spec.name), max_nodes):
            close(state, machine, "above its pool's limit")
    due_ns, machines = NEVER, in_service(pools, pool)
    staying = {m.request for m in machines if m.together and m.id not in surplus}
    for machine in machines:
        if machine.id not in surplus or machine.request in staying:
            state.put(replace(machine, surplus_since_ns=None))
        else:
            since_ns = state.now if machine.surplus_since_ns is None else machine.surplus_since_ns
            machine = state.put(replace(machine, surplus_since_ns=since_ns))
            if (over_ns := since_ns + pool.spec.idle_timeout) > state.now:
                due_ns = min(due_ns, over_ns)
            elif machine.stage is not MachineStage.REQUESTED:
                close(state, machine, "no longer needed")
    return due_ns
