"""One decision across pools, after the work that has room has been placed."""

from msgspec.structs import replace

from tidelane.core.provisioning.dry_run import DryRun
from tidelane.core.provisioning.growth import Growth
from tidelane.core.provisioning.lifecycle import return_emptied
from tidelane.core.provisioning.scale_down import (
    expiring,
    find_surplus,
    in_service,
    rehouse,
    steadied,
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
from tidelane.model.units import MILLISECOND, NEVER, SECOND

REVIEW_NS = 30 * SECOND
"""Forecasts and checkpoints change the answer without changing a record."""
FREE_WORK = 200
REST_PER_TRY_NS = MILLISECOND


class PoolAutoscaler:
    def __init__(
        self, scheduler: Scheduler, migrations: Migrations, services: ReplicaAutoscaler
    ) -> None:
        self._state, self._scheduler, self._migrations = scheduler.state, scheduler, migrations
        self._growth = Growth(self._state, services.targets)
        self._last_ns = self._not_before_ns = 0
        self._due_ns = NEVER

    def run(self) -> None:
        state, fleet = self._state, self._state.pools
        if not any(pool.spec.elastic for pool in fleet.pools.values()):
            return
        if state.changes:
            self._due_ns = min(self._due_ns, _review_ns(state, fleet, self._last_ns))
        fleet.stale |= state.now >= min(self._due_ns, self._last_ns + REVIEW_NS)
        if fleet.stale and state.now >= self._not_before_ns:
            changes, dry_run = len(state.changes), DryRun(self._scheduler, self._migrations)
            self._due_ns = _size(dry_run, self._growth)
            # A large dry run is followed by a rest, so that it takes a bounded share of the time.
            work = dry_run.tries + len(fleet.machines) // 4
            self._not_before_ns = state.now + (work * REST_PER_TRY_NS if work > FREE_WORK else 0)
            self._last_ns, fleet.stale = state.now, False
            if any(isinstance(change.record, Node) for change in state.changes[changes:]):
                self._due_ns = state.now + 1  # Replicas are to move, which a step decides.
            if len(state.changes) > changes:
                return_emptied(state, fleet)
        state.set_alarm("pools", max(self._not_before_ns, 0 if fleet.stale else self._due_ns))


def _review_ns(state: ClusterState, fleet: Pools, last_ns: int) -> int:
    """Replicas come and go all the time. While they find room, that can wait for a review."""
    for change in state.changes:
        record = change.record
        owner = record.workload if isinstance(record, Allocation) else record.id
        if state.missing_replicas or state.pending or owner not in state.services:
            return state.now
    return last_ns + min(REVIEW_NS, *(pool.spec.idle_timeout for pool in fleet.pools.values()))


def _size(dry_run: DryRun, growth: Growth) -> int:
    """Returns when to look again."""
    state, fleet = dry_run.state, dry_run.fleet
    pools = [pool for pool in fleet.pools.values() if pool.spec.elastic]
    mark, untried = state.mark(), dict(state.pending.untried)
    scale_up = ScaleUp(dry_run)
    dry_run.pretend_the_coming()
    ending, renewal_ns = expiring(state, fleet)
    for machine in ending:
        state.put(state.nodes[machine.id].cordoned(ClosedBy.RETURNING))
    if fleet.machines or scale_up.has_room():
        for need in needs(state, growth, max(pool.spec.lead_time for pool in pools)):
            scale_up.provide(need)
    surplus = find_surplus(dry_run, scale_up)
    state.roll_back(mark)
    surplus = steadied(state, fleet, surplus)
    replaceable = [machine for machine in ending if rehouse(dry_run, machine)]
    state.pending.untried = untried

    fleet.awaited = scale_up.awaited
    for machine in scale_up.wanted.values():
        state.put(machine)
    for machine in replaceable:
        close(state, machine, "replaced before its loan ends", evict=False)
    due = [scale_up.again_ns, renewal_ns, *(_shrink(state, fleet, p, surplus) for p in pools)]
    due += (s.until_ns for p in pools for s in p.backoffs.values() if s.until_ns > state.now)
    return min(due)


def _shrink(state: ClusterState, fleet: Pools, pool: Pool, surplus: set[str]) -> int:
    """Start or stop each machine's idle timer, and close those whose timer has run out."""
    if len(in_service(fleet, pool)) > (most := pool.spec.nodes.max):
        for machine in above_limit(state, fleet.machines_of(pool.spec.name), most):
            close(state, machine, "above its pool's limit")
    due_ns, machines = NEVER, in_service(fleet, pool)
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
