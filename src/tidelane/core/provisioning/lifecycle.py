"""What time and changed specs do to machines, before any work is placed."""

from msgspec.structs import replace

from tidelane.core.lifecycle.grace import grace_ns
from tidelane.core.lifecycle.nodes import remove_node
from tidelane.core.provisioning.registration import advance, sync_cordon
from tidelane.core.provisioning.termination import close
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pools import Pool, Pools
from tidelane.model.fleet import Machine, MachineStage
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.states import ClosedBy, Stage
from tidelane.model.units import NEVER, SECOND, roughly

EXIT_MARGIN_NS = 10 * SECOND
"""Allowed beyond a job's grace, for it to be seen gone."""
LEASE_PROPAGATION_NS = 15 * SECOND
"""A node that stopped responding this soon after its lease changed may not know the new one."""


def reconcile_machines(state: ClusterState) -> None:
    pools = state.pools
    if pools.redeclared:
        _follow_declarations(state, pools)
    if pools.by_name or pools.machines:
        due = [_reconcile_machine(state, pools, id_) for id_ in sorted(pools.machines)]
        due += [_enforce_lease(state, pool) for pool in pools.by_name.values() if pool.spec.lease]
        return_emptied(state, pools)
        state.set_alarm("machines", min(due, default=NEVER))


def return_emptied(state: ClusterState, pools: Pools) -> None:
    closing = [m for m in pools.machines.values() if m.stage is MachineStage.CLOSING]
    if not closing:
        return
    busy = {
        machine.request
        for machine in pools.machines.values()
        if machine.together and not _is_ready_to_go(state, machine)
    }
    for machine in closing:
        if machine.request not in busy and _is_ready_to_go(state, machine):
            advance(state, machine, MachineStage.RETURNING, machine.note)


def notice_ns(state: ClusterState, info: NodeInfo) -> int:
    """How long before a node expires its jobs are told to save their work and stop."""
    graces = (grace_ns(state, state.workloads[a.workload]) for a in info.allocations.values())
    return max(graces, default=0) + EXIT_MARGIN_NS


def _is_ready_to_go(state: ClusterState, machine: Machine) -> bool:
    if machine.stage is not MachineStage.CLOSING:
        return machine.stage is MachineStage.RETURNING
    info = state.node_infos.get(machine.id)
    return not info or all(a.stage is Stage.STUCK for a in info.allocations.values())


def _follow_declarations(state: ClusterState, pools: Pools) -> None:
    pools.redeclared, pools.stale = False, True
    before, pools.by_name = pools.by_name, {}
    for spec in state.declared(PoolSpec):
        old = before.pop(spec.name, None)
        if old and old.spec == spec:
            pools.by_name[spec.name] = old
        else:
            same_lease = old and old.spec.lease == spec.lease
            pools.by_name[spec.name] = Pool(
                spec, old.lease_since_ns if old and same_lease else state.now
            )
    for name, deleted in before.items():
        for machine in pools.machines_of(name):
            machine = state.put(replace(machine, last_spec=deleted.spec))
            if deleted.spec.borrows:
                close(state, machine, "given up with its pool")
    for machine in list(pools.machines.values()):
        last = pool.spec if (pool := pools.by_name.get(machine.pool)) else machine.last_spec
        if last and not last.borrows and not (pool and machine.id in last.switched):
            state.drop(machine)  # An own host stays as it is when its BMC is no longer listed.
    for node in [node for node in state.nodes.values() if node.pool]:
        if node.pool in pools.by_name or node.closed_by is not ClosedBy.NOT_BORROWED:
            sync_cordon(state, node)


def _reconcile_machine(state: ClusterState, pools: Pools, id_: str) -> int:
    """Returns when it next needs a look."""
    machine, info = pools.machines[id_], state.node_infos.get(id_)
    pool = pools.by_name.get(machine.pool)
    spec = pool.spec if pool else machine.last_spec
    if spec is None or machine.stage in (MachineStage.REQUESTED, MachineStage.RETURNING):
        return NEVER
    if machine.stage is MachineStage.STARTING:
        if machine.leave_by_ns <= state.now:
            close(state, machine, "no longer wanted")
        elif (late_ns := machine.since_ns + spec.start_timeout) > state.now:
            return late_ns
        else:
            note = f"not there after {roughly(spec.start_timeout)}"
            if pool:
                pool.back_off(machine, state.now, f"{machine.id} was {note}")
            close(state, machine, note)
        return NEVER
    if info is None:
        if spec.borrows:
            close(state, machine, "declared dead")
        else:
            state.drop(machine)
        return NEVER
    if (silent_ns := info.node.silent_since_ns) is not None and spec.borrows:
        if not machine.standing:
            # Ending it is what makes it safe to run its jobs elsewhere.
            if (dead_ns := silent_ns + spec.start_timeout) > state.now:
                return dead_ns
            if not info.node.closed:
                state.put(info.node.cordoned(ClosedBy.NOT_BORROWED))
            advance(state, machine, MachineStage.RETURNING, "not responding for too long")
        return NEVER
    if info.node.expires_ns == NEVER:
        return NEVER
    # A long grace must not use up most of a short `max_duration`.
    max_notice_ns = (spec.max_duration or NEVER) // 2
    if (last_ns := info.node.expires_ns - min(notice_ns(state, info), max_notice_ns)) > state.now:
        return last_ns
    close(state, machine, "at the end of its loan")
    return NEVER


def _enforce_lease(state: ClusterState, pool: Pool) -> int:
    due_ns = NEVER
    for info in [r for r in state.node_infos.values() if r.node.pool == pool.spec.name]:
        silent_ns = info.node.silent_since_ns
        if (
            info.allocations
            and silent_ns
            and silent_ns > pool.lease_since_ns + LEASE_PROPAGATION_NS
        ):
            over_ns = silent_ns + (pool.spec.lease or 0) + EXIT_MARGIN_NS
            if over_ns <= state.now:
                remove_node(state, info.node.id, f"the lease of its node {info.node.id} ran out")
            else:
                due_ns = min(due_ns, over_ns)
    return due_ns
