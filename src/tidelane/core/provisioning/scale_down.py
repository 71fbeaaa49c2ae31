"""Scaling down: the machines that are idle, or whose work fits on nodes that stay."""

from collections import defaultdict

from tidelane.core.provisioning.dry_run import DryRun
from tidelane.core.provisioning.scale_up import USUAL_STAY_NS, ScaleUp
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pools import Pool, Pools
from tidelane.model.fleet import Machine, MachineStage
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import LEAVING, STAGE_RESOURCES, ClosedBy, Stage
from tidelane.model.units import HOUR, MINUTE, NEVER

FRESH_CHECKPOINT_NS = 15 * MINUTE
"""A job is moved only if it has saved this recently, since it may lose the work done since."""
REPLICA_START_NS = 2 * MINUTE
MAX_MISSES = 2


def in_service(pools: Pools, pool: Pool) -> list[Machine]:
    going = (MachineStage.CLOSING, MachineStage.RETURNING)
    return [m for m in pools.machines_of(pool.spec.name) if m.stage not in going]


def find_surplus(dry_run: DryRun, scale_up: ScaleUp) -> set[str]:
    """Runs in a dry run that has placed all pending work. Also tops up minimums and reserves."""
    state, pools, surplus = dry_run.state, dry_run.pools, set[str]()
    spare: dict[str, int] = {}
    lacking: dict[str, int] = {}
    occupied: list[Machine] = []
    for name, pool in pools.by_name.items():
        machines = in_service(pools, pool)
        held = len(machines) + sum(m.pool == name for m in scale_up.wanted.values())
        # An own host that an admin has drained is being worked on, so its power is left alone.
        machines = [m for m in machines if pool.spec.borrows or not _is_closed(state, m)]
        idle = [m for m in machines if not work_on(state, m)]
        idle.sort(key=lambda m: (_is_closed(state, m), m.rent_micro, not m.held, m.id))
        ready = sum(not _is_closed(state, m) for m in idle)
        kept = max(min(pool.spec.reserve, ready), pool.spec.nodes.min - (held - len(idle)))
        lacking[name] = pool.spec.reserve - ready
        surplus |= {m.id for m in idle[kept:]}
        spare[name] = held - len(idle[kept:]) - pool.spec.nodes.min
        # Work must not move into the reserve, or another node would be woken to refill it.
        for machine in idle:
            _cordon(state, machine)
        if pool.spec.price or not pool.spec.borrows:
            movable = (m for m in machines if m.held and not (m.together or m.prepaid))
            # Rented nodes with jobs alone are left to `consolidation`.
            occupied += [
                m for m in movable if (_replicas_on if m.rent_micro else work_on)(state, m)
            ]
    misses, vacated = 0, list[Machine]()
    occupied.sort(key=lambda m: (-m.rent_micro, _since_ns(m), len(work_on(state, m)), m.id))
    for machine in occupied:
        if spare[machine.pool] > 0 and all(_may_move(dry_run, a) for a in work_on(state, machine)):
            mark = state.mark()
            if _drain(dry_run, machine, work_on(state, machine)):
                vacated.append(machine)
                spare[machine.pool] -= 1
            else:
                state.roll_back(mark)
                if (misses := misses + 1) == MAX_MISSES:
                    break
    for machine in reversed(vacated):
        if lacking[machine.pool] > 0:  # The reserve would only wake it again.
            lacking[machine.pool] -= 1
        else:
            surplus.add(machine.id)
    for name, pool in pools.by_name.items():
        scale_up.top_up(pool, max(-spare[name], lacking[name]))
    return surplus


def stable_surplus(state: ClusterState, pools: Pools, surplus: set[str]) -> set[str]:
    """Which of several equal empty nodes a dry run fills is chance, and no reason to restart
    an idle timer. So only their count is kept, and those that have been surplus longest stay so.
    """
    equals: dict[object, list[Machine]] = defaultdict(list)
    for pool in pools.by_name.values():
        for m in in_service(pools, pool):
            node = state.nodes.get(m.id)
            if not (m.together or work_on(state, m) or (m.held and _is_closed(state, m))):
                kind = (node.hardware if node else m.id) if m.standing else m.offer
                equals[m.pool, kind, node.expires_ns if node else NEVER].append(m)
    for machines in equals.values():
        count = sum(machine.id in surplus for machine in machines)
        machines.sort(key=lambda m: (_since_ns(m), m.stage is MachineStage.JOINED, m.id))
        surplus = surplus - {m.id for m in machines} | {m.id for m in machines[:count]}
    return surplus


def prepaid_in_hand(pools: Pools, surplus: set[str]) -> set[str]:
    """What is prepaid goes back last, unless it takes up the last places in its pool."""
    held = [machine for pool in pools.by_name.values() for machine in in_service(pools, pool)]
    if not any(machine.rent_micro and machine.id not in surplus for machine in held):
        return set()
    roomy = {n for n, pool in pools.by_name.items() if len(pools.by_pool[n]) < pool.spec.nodes.max}
    return {machine.id for machine in held if machine.prepaid and machine.pool in roomy}


def expiring(state: ClusterState, pools: Pools) -> tuple[list[Machine], int]:
    """The machines whose replicas must move by now, and when the next one's must."""
    ending, next_ns = [], NEVER
    for pool in pools.by_name.values():
        ahead_ns = 2 * pool.spec.lead_time + REPLICA_START_NS
        ahead_ns = min(ahead_ns, (pool.spec.max_duration or NEVER) // 2)
        for machine in in_service(pools, pool):
            node = state.nodes.get(machine.id)
            if node and node.expires_ns != NEVER and _replicas_on(state, machine):
                if node.expires_ns - ahead_ns <= state.now:
                    ending.append(machine)
                else:
                    next_ns = min(next_ns, node.expires_ns - ahead_ns)
    return ending, next_ns


def can_move_replicas(dry_run: DryRun, machine: Machine) -> bool:
    """Whether the machine's replicas would fit now on nodes that outlast it."""
    state, mark = dry_run.state, dry_run.state.mark()
    ends_ns = state.nodes[machine.id].expires_ns
    for node in [n for n in state.nodes.values() if n.expires_ns <= ends_ns]:
        state.put(node.cordoned(ClosedBy.RETURNING))
    replicas = _replicas_on(state, machine)
    placed = all(dry_run.schedule(state.workloads[replica.workload]) for replica in replicas)
    state.roll_back(mark)
    return placed


def _drain(dry_run: DryRun, machine: Machine, work: list[Allocation]) -> bool:
    state = dry_run.state
    _cordon(state, machine)
    for allocation in work:
        state.drop(allocation)
    work.sort(key=lambda allocation: -len(allocation.devices))
    for allocation in work:
        workload = state.workloads[allocation.workload]
        nodes = dry_run.schedule(workload, preempting=False)
        there = dry_run.pools.machines.get(nodes[0]) if nodes else None
        if not nodes or (there and (there.rent_micro > machine.rent_micro or not there.held)):
            return False
        if there is None and _is_new(state, nodes[0]):
            return False
        # A replica serves until its successor has the data. A job would wait for it.
        transfer = state.data.distance(workload, state.node_infos[nodes[0]]).transfer
        if transfer.mib and not workload.is_service:
            return False
        if transfer.price_micro > machine.rent_micro * machine.gpus * USUAL_STAY_NS // HOUR:
            return False
    return True


def _is_new(state: ClusterState, node: str) -> bool:
    """Whether the node exists only in this dry run."""
    pool = state.pools.by_name.get(state.nodes[node].pool)
    return pool is not None and (pool.spec.borrows or node in pool.spec.switched)


def checkpoints_follow(job: Workload, pool: Pool | None) -> bool:
    """Whether the job's checkpoints are found beyond one node of this pool."""
    return pool is None or pool.spec.shared_files or bool(job.job.checkpoints)


def _may_move(dry_run: DryRun, allocation: Allocation) -> bool:
    workload, now_ns = dry_run.state.workloads[allocation.workload], dry_run.state.now
    if allocation.size > 1 or workload.is_service:
        return allocation.size == 1
    pool = dry_run.pools.by_name.get(dry_run.state.nodes[allocation.node].pool)
    if not checkpoints_follow(workload, pool):
        return False
    saves = allocation.started_ns < allocation.saved_ns > now_ns - FRESH_CHECKPOINT_NS
    return saves and allocation.stage is Stage.RUNNING and dry_run.migrations.may_move(workload)


def work_on(state: ClusterState, machine: Machine) -> list[Allocation]:
    """A sleeping replica keeps no node: it is a spare, and can be started again."""
    info = state.node_infos.get(machine.id)
    return [
        a
        for a in (info.allocations.values() if info else ())
        if a.stage not in LEAVING
        if STAGE_RESOURCES[a.stage].planned.gpu_memory or not state.workloads[a.workload].is_service
    ]


def _replicas_on(state: ClusterState, machine: Machine) -> list[Allocation]:
    return [a for a in work_on(state, machine) if state.workloads[a.workload].is_service]


def _since_ns(machine: Machine) -> int:
    return NEVER if machine.surplus_since_ns is None else machine.surplus_since_ns


def _is_closed(state: ClusterState, machine: Machine) -> bool:
    info = state.node_infos.get(machine.id)
    return info is not None and not info.open


def _cordon(state: ClusterState, machine: Machine) -> None:
    if node := state.nodes.get(machine.id):
        state.put(node if node.closed else node.cordoned(ClosedBy.RETURNING))
