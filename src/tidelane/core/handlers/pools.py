"""What providers report, into the records."""

from msgspec.structs import replace

from tidelane.core.provisioning.registration import advance, sync_cordon
from tidelane.core.provisioning.termination import close, forget
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pools import Pool, Pools
from tidelane.model.fleet import (
    Instance,
    InstanceState,
    InventoryListed,
    Machine,
    MachineStage,
    Offer,
    PoolFailed,
    Requested,
    ReturnFailed,
)


def on_inventory_listed(event: InventoryListed, state: ClusterState) -> None:
    fleet, inventory = state.pools, event.inventory
    pool = fleet.pools.get(event.pool)
    if pool:
        fleet.stale |= bool(pool.failure) or pool.offers != inventory.offers
        pool.offers, pool.failure, pool.trouble = inventory.offers, "", inventory.trouble
        pool.off = frozenset(x.machine for x in inventory.loans if x.state is InstanceState.GONE)
    loans = {loan.machine: loan for loan in inventory.loans}
    for machine in fleet.machines_of(event.pool):
        loan = loans.get(machine.id)
        if loan and loan.state is not InstanceState.GONE:
            _seen(state, pool, machine, loan)
        elif _is_gone(machine, loan, event.began_ns):
            note = (loan and loan.note) or "taken away by its provider"
            if pool and machine.stage is MachineStage.STARTING:
                earlier = "" if loan and loan.note else machine.note
                pool.back_off(machine, state.now, earlier or f"{machine.id} was {note}")
            forget(state, machine, note)
    named = {node: offer for offer in inventory.offers for node in offer.nodes or ()}
    for loan in inventory.loans if pool else ():
        if loan.machine not in fleet.machines and loan.state not in _NO_CLAIM:
            _take_in(state, fleet, fleet.pools[event.pool], loan, named.get(loan.machine))


def on_pool_failed(event: PoolFailed, state: ClusterState) -> None:
    fleet = state.pools
    if pool := fleet.pools.get(event.pool):
        fleet.stale |= not pool.failure
        pool.failure = event.reason


def on_requested(event: Requested, state: ClusterState) -> None:
    fleet = state.pools
    for machine in (fleet.machines[id_] for id_ in event.machines if id_ in fleet.machines):
        machine = replace(machine, unsure_until_ns=state.now + event.unsure_for_ns)
        if machine.stage is not MachineStage.REQUESTED:
            state.put(machine)
        elif event.declined:
            state.drop(machine)
            if pool := fleet.pools.get(event.pool):
                pool.back_off(machine, state.now, event.error)
        else:
            advance(state, machine, MachineStage.STARTING, event.error)


def on_return_failed(event: ReturnFailed, state: ClusterState) -> None:
    for id_ in event.machines:
        if machine := state.table(Machine).get(id_):
            state.put(replace(machine, note=event.error))


_NO_CLAIM = (InstanceState.GONE, InstanceState.UNKNOWN)


def _is_gone(machine: Machine, loan: Instance | None, surveyed_ns: int) -> bool:
    if machine.stage is MachineStage.REQUESTED:
        return False
    # A host that was told to power on still reads as off for a while.
    certain = machine.seen or (loan is not None and not machine.standing)
    return certain or surveyed_ns >= machine.unsure_until_ns


def _seen(state: ClusterState, pool: Pool | None, machine: Machine, loan: Instance) -> None:
    if loan.state is InstanceState.UNKNOWN:
        return
    held = machine.held or loan.state is InstanceState.HELD
    note = loan.note if machine.stage is MachineStage.STARTING else machine.note
    machine = state.put(replace(machine, seen=True, held=held, handle=loan.handle, note=note))
    if loan.state is InstanceState.ENDING:
        queues = pool and any(o.queues for o in pool.offers or () if o.name == machine.offer)
        joined = machine.stage is MachineStage.JOINED
        if pool and (machine.stage is MachineStage.STARTING or (joined and not queues)):
            pool.back_off(machine, state.now, f"{machine.id} was {loan.note or 'recalled'}")
        if machine.stage is not MachineStage.RETURNING:
            machine = state.put(replace(machine, leave_by_ns=loan.ends_ns))
            close(state, machine, loan.note or "recalled by its provider")
    elif node := state.nodes.get(machine.id):
        sync_cordon(state, node)


def _take_in(
    state: ClusterState, fleet: Pools, pool: Pool, loan: Instance, offer: Offer | None
) -> None:
    """A loan with no record is adopted if it is a named node that works, and otherwise ended."""
    node = state.nodes.get(loan.machine)
    works = node and not node.silent and loan.state is InstanceState.HELD
    if not pool.spec.borrows and not (offer and works):
        return  # Someone switched the host on for a purpose of their own.
    if node and node.pool not in ("", pool.spec.name):
        return
    machine = Machine(
        loan.machine,
        pool.spec.name,
        request=fleet.new_request(),
        offer=offer.name if offer else "",
        price_micro=pool.price_micro(offer or Offer("")),
        standing=offer is not None,
        seen=True,
        held=loan.state is InstanceState.HELD,
        handle=loan.handle,
    )
    advance(state, machine, MachineStage.STARTING)
    if node and offer and works:
        sync_cordon(state, state.put(replace(node, pool=machine.pool)))
    else:
        close(state, fleet.machines[machine.id], "found without a record")
