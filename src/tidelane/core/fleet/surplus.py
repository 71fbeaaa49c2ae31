"""Which machines could go: the idle ones, and those whose work fits in room that stays."""

from collections import defaultdict

from msgspec.structs import replace

from tidelane.core.fleet.getting import Getter
from tidelane.core.fleet.pools import Fleet, Pool
from tidelane.core.fleet.rehearsal import Rehearsal
from tidelane.core.state.state import State
from tidelane.model.fleet import Machine, MachineStage
from tidelane.model.records import Allocation
from tidelane.model.states import LEAVING, TERMS, Stage
from tidelane.model.units import MINUTE, NEVER

FRESH_CHECKPOINT_NS = 15 * MINUTE
"""A job is moved only if it has saved this recently, since it may lose the work done since."""
REPLICA_START_NS = 2 * MINUTE
MOST_MISSES = 2


def in_service(fleet: Fleet, pool: Pool) -> list[Machine]:
    going = (MachineStage.CLOSING, MachineStage.RETURNING)
    return [m for m in fleet.machines_of(pool.spec.name) if m.stage not in going]


def find_surplus(rehearsal: Rehearsal, getter: Getter) -> set[str]:
    """Within a rehearsal that has seated all needs. It also tops up minimums and reserves."""
    state, fleet, surplus = rehearsal.state, rehearsal.fleet, set[str]()
    spare: dict[str, int] = {}
    lacking: dict[str, int] = {}
    occupied: list[Machine] = []
    for name, pool in fleet.pools.items():
        machines = in_service(fleet, pool)
        held = len(machines) + sum(m.pool == name for m in getter.wanted.values())
        # An own host that an admin has drained is being worked on, so its power is left alone.
        machines = [m for m in machines if pool.spec.borrows or not _is_closed(state, m)]
        idle = [m for m in machines if not _work_on(state, m)]
        idle.sort(key=lambda m: (_is_closed(state, m), m.price_micro, not m.held, m.id))
        ready = sum(not _is_closed(state, m) for m in idle)
        kept = max(min(pool.spec.reserve, ready), pool.spec.nodes.least - (held - len(idle)))
        lacking[name] = pool.spec.reserve - ready
        surplus |= {m.id for m in idle[kept:]}
        spare[name] = held - len(idle[kept:]) - pool.spec.nodes.least
        # Work must not move into the reserve, or another node would be woken to refill it.
        for machine in idle:
            _shut(state, machine)
        if pool.spec.price or not pool.spec.borrows:
            occupied += [m for m in machines if m.held and not m.together and _work_on(state, m)]
    misses, vacated = 0, list[Machine]()
    occupied.sort(key=lambda m: (-m.price_micro, _since_ns(m), len(_work_on(state, m)), m.id))
    for machine in occupied:
        if spare[machine.pool] > 0 and all(_may_move(state, a) for a in _work_on(state, machine)):
            mark = state.mark()
            if _vacate(rehearsal, machine, _work_on(state, machine)):
                vacated.append(machine)
                spare[machine.pool] -= 1
            else:
                state.roll_back(mark)
                if (misses := misses + 1) == MOST_MISSES:
                    break
    for machine in reversed(vacated):
        if lacking[machine.pool] > 0:  # The reserve would only wake it again.
            lacking[machine.pool] -= 1
        else:
            surplus.add(machine.id)
    for name, pool in fleet.pools.items():
        getter.top_up(pool, max(-spare[name], lacking[name]))
    return surplus


def steadied(state: State, fleet: Fleet, surplus: set[str]) -> set[str]:
    """Which of several equal empty nodes a rehearsal fills is chance, and no reason to restart
    an idle timer. So only their count is kept, and those that have been surplus longest stay so.
    """
    equals: dict[object, list[Machine]] = defaultdict(list)
    for pool in fleet.pools.values():
        for m in in_service(fleet, pool):
            node = state.nodes.get(m.id)
            if not (m.together or _work_on(state, m) or (m.held and _is_closed(state, m))):
                kind = (node.hardware if node else m.id) if m.standing else m.offer
                equals[m.pool, kind, node.expires_ns if node else NEVER].append(m)
    for machines in equals.values():
        count = sum(machine.id in surplus for machine in machines)
        machines.sort(key=lambda m: (_since_ns(m), m.stage is MachineStage.JOINED, m.id))
        surplus = surplus - {m.id for m in machines} | {m.id for m in machines[:count]}
    return surplus


def expiring(state: State, fleet: Fleet) -> tuple[list[Machine], int]:
    """The machines whose replicas need a new home by now, and when the next one's will."""
    ending, next_ns = [], NEVER
    for pool in fleet.pools.values():
        ahead_ns = 2 * pool.spec.lead_time + REPLICA_START_NS
        ahead_ns = min(ahead_ns, (pool.spec.max_duration or NEVER) // 2)
        for machine in in_service(fleet, pool):
            node = state.nodes.get(machine.id)
            if node and node.expires_ns != NEVER and _replicas_on(state, machine):
                if node.expires_ns - ahead_ns <= state.now:
                    ending.append(machine)
                else:
                    next_ns = min(next_ns, node.expires_ns - ahead_ns)
    return ending, next_ns


def rehouse(rehearsal: Rehearsal, machine: Machine) -> bool:
    """Whether the machine's replicas would find room now on nodes that outlast it."""
    state, mark = rehearsal.state, rehearsal.state.mark()
    ends_ns = state.nodes[machine.id].expires_ns
    for node in [n for n in state.nodes.values() if n.expires_ns <= ends_ns]:
        state.put(replace(node, closed="expiring"))
    replicas = _replicas_on(state, machine)
    housed = all(rehearsal.seat(state.workloads[replica.workload]) for replica in replicas)
    state.roll_back(mark)
    return housed


def _vacate(rehearsal: Rehearsal, machine: Machine, work: list[Allocation]) -> bool:
    state = rehearsal.state
    _shut(state, machine)
    for allocation in work:
        state.drop(allocation)
    work.sort(key=lambda allocation: -len(allocation.devices))
    for allocation in work:
        nodes = rehearsal.seat(state.workloads[allocation.workload], preempting=False)
        there = rehearsal.fleet.machines.get(nodes[0]) if nodes else None
        if not nodes or (there and (there.price_micro > machine.price_micro or not there.held)):
            return False
        if there is None and _is_new(state, nodes[0]):
            return False
    return True


def _is_new(state: State, node: str) -> bool:
    """Whether the node exists only in this rehearsal."""
    pool = state.part(Fleet).pools.get(state.nodes[node].pool)
    return pool is not None and (pool.spec.borrows or node in pool.spec.bmc)


def _may_move(state: State, allocation: Allocation) -> bool:
    workload = state.workloads[allocation.workload]
    if workload.is_service:
        return True
    saves = allocation.started_ns < allocation.saved_ns > state.now - FRESH_CHECKPOINT_NS
    alone = allocation.size == 1 and allocation.stage is Stage.RUNNING
    return saves and alone and workload.spec.preemption != "never"


def _work_on(state: State, machine: Machine) -> list[Allocation]:
    """A sleeping replica keeps no node: it is a spare, and can be started again."""
    room = state.rooms.get(machine.id)
    return [
        a
        for a in (room.allocations.values() if room else ())
        if a.stage not in LEAVING
        if TERMS[a.stage].planned.gpu_memory or not state.workloads[a.workload].is_service
    ]


def _replicas_on(state: State, machine: Machine) -> list[Allocation]:
    return [a for a in _work_on(state, machine) if state.workloads[a.workload].is_service]


def _since_ns(machine: Machine) -> int:
    return NEVER if machine.surplus_since_ns is None else machine.surplus_since_ns


def _is_closed(state: State, machine: Machine) -> bool:
    room = state.rooms.get(machine.id)
    return room is not None and not room.open


def _shut(state: State, machine: Machine) -> None:
    if node := state.nodes.get(machine.id):
        state.put(replace(node, closed=node.closed or "surplus"))
