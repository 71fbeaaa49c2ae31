"""A node of a borrowing pool takes work only while its machine is held."""

from msgspec.structs import replace

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pools import declared_pool
from tidelane.model.fleet import Machine, MachineStage
from tidelane.model.records import Node
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.states import ClosedBy
from tidelane.model.units import MINUTE

MAX_UNLISTED_NS = 5 * MINUTE
CLOSED_BY_POOL = (ClosedBy.NOT_BORROWED, ClosedBy.RETURNING)


def advance(state: ClusterState, machine: Machine, stage: MachineStage, note: str = "") -> Machine:
    moved = replace(machine, stage=stage, since_ns=state.now, note=note, surplus_since_ns=None)
    return state.put(moved)


def pool_of_node(state: ClusterState, name: str, claimed: str) -> str:
    """The records know better than an agent's word."""
    if machine := state.table(Machine).get(name):
        return machine.pool
    return claimed or next((s.name for s in state.declared(PoolSpec) if name in s.switched), "")


def sync_cordon(state: ClusterState, node: Node) -> None:
    """Cordon or uncordon a node to match its machine. Call it after a join or an inventory."""
    pools, spec = state.pools, declared_pool(state, node.pool)
    machine = pools.machines.get(node.id)
    coming = machine and machine.stage in (MachineStage.REQUESTED, MachineStage.STARTING)
    borrows = bool(spec and spec.borrows)
    if (
        machine
        and coming
        and not node.silent
        and (machine.held or not (machine.standing and borrows))
    ):
        joined = replace(machine, held=True, gpus=len(node.hardware.devices))
        if machine.stage is MachineStage.REQUESTED:  # The provider may not list it yet.
            joined = replace(joined, unsure_until_ns=state.now + MAX_UNLISTED_NS)
        machine = advance(state, joined, MachineStage.JOINED)
        if pool := pools.by_name.get(machine.pool):
            pool.found[machine.offer] = node.found
            pool.backoffs.pop(machine.id if machine.standing else machine.offer, None)
    if machine:
        node = state.put(_on_the_terms_of(machine, node, spec))
    if machine and machine.stage in (MachineStage.CLOSING, MachineStage.RETURNING):
        state.put(node if node.closed else node.cordoned(ClosedBy.RETURNING))
    elif borrows and not (machine and machine.stage is MachineStage.JOINED):
        if node.closed_by in (ClosedBy.NOBODY, ClosedBy.RETURNING):
            state.put(node.uncordoned().cordoned(ClosedBy.NOT_BORROWED))
    elif node.closed_by in CLOSED_BY_POOL:
        state.put(_opened(node))


def _on_the_terms_of(machine: Machine, node: Node, spec: PoolSpec | None) -> Node:
    """An agent knows neither its rent nor when its reservation ends, which may be put off."""
    expires_ns = node.expires_ns
    if machine.prepaid:
        capped = spec and spec.max_duration
        expires_ns = min(expires_ns, machine.ends_ns) if capped else machine.ends_ns
    return replace(node, rent_micro=machine.rent_micro, expires_ns=expires_ns)


def reopen(state: ClusterState, node: Node) -> None:
    """Unless its pool or a health check keeps it closed."""
    sync_cordon(state, state.put(node.uncordoned()))
    if not (node := state.nodes[node.id]).closed:
        state.put(_opened(node))


def _opened(node: Node) -> Node:
    node = node.uncordoned()
    return node.cordoned(ClosedBy.HEALTH_CHECK, node.failed_check) if node.failed_check else node
