"""Updating machines' records from what their providers report."""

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
    pools, inventory = state.pools, event.inventory
    pool = pools.by_name.get(event.pool)
    if pool:
        pools.stale |= bool(pool.failure) or pool.offers != inventory.offers
        pool.offers, pool.failure, pool.trouble = inventory.offers, "", inventory.trouble
        pool.off = frozenset(
            x.machine for x in inventory.instances if x.state is InstanceState.GONE
        )
    instances = {instance.machine: instance for instance in inventory.instances}
    for machine in pools.machines_of(event.pool):
        instance = instances.get(machine.id)
        if instance and instance.state is not InstanceState.GONE:
            _update_machine(state, pool, machine, instance)
        elif _is_gone(machine, instance, event.began_ns):
            note = (instance and instance.note) or "taken away by its provider"
            if pool and machine.stage is MachineStage.STARTING:
                earlier = "" if instance and instance.note else machine.note
                pool.back_off(machine, state.now, earlier or f"{machine.id} was {note}")
            forget(state, machine, note)
    named = {node: offer for offer in inventory.offers for node in offer.nodes or ()}
    for instance in inventory.instances if pool else ():
        if instance.machine not in pools.machines and instance.state not in _NOT_HELD:
            _adopt_or_terminate(
                state, pools, pools.by_name[event.pool], instance, named.get(instance.machine)
            )


def on_pool_failed(event: PoolFailed, state: ClusterState) -> None:
    pools = state.pools
    if pool := pools.by_name.get(event.pool):
        pools.stale |= not pool.failure
        pool.failure = event.reason


def on_requested(event: Requested, state: ClusterState) -> None:
    pools = state.pools
    for machine in (pools.machines[id_] for id_ in event.machines if id_ in pools.machines):
        machine = replace(machine, unsure_until_ns=state.now + event.unsure_for_ns)
        if machine.stage is not MachineStage.REQUESTED:
            state.put(machine)
        elif event.declined:
            state.drop(machine)
            if pool := pools.by_name.get(event.pool):
                pool.back_off(machine, state.now, event.error)
        else:
            advance(state, machine, MachineStage.STARTING, event.error)


def on_return_failed(event: ReturnFailed, state: ClusterState) -> None:
    for id_ in event.machines:
        if machine := state.table(Machine).get(id_):
            state.put(replace(machine, note=event.error))


_NOT_HELD = (InstanceState.GONE, InstanceState.UNKNOWN)


def _is_gone(machine: Machine, instance: Instance | None, listed_ns: int) -> bool:
    if machine.stage is MachineStage.REQUESTED:
        return False
    # A host that was told to power on still reads as off for a while.
    certain = machine.seen or (instance is not None and not machine.standing)
    return certain or listed_ns >= machine.unsure_until_ns


def _update_machine(
    state: ClusterState, pool: Pool | None, machine: Machine, instance: Instance
) -> None:
    if instance.state is InstanceState.UNKNOWN:
        return
    held = machine.held or instance.state is InstanceState.HELD
    note = instance.note if machine.stage is MachineStage.STARTING else machine.note
    offer = next((o for o in (pool and pool.offers) or () if o.name == machine.offer), None)
    if offer and machine.prepaid:
        machine = replace(machine, ends_ns=offer.ends_ns)
    machine = state.put(replace(machine, seen=True, held=held, handle=instance.handle, note=note))
    if instance.state is InstanceState.ENDING:
        queues = offer and offer.queues
        joined = machine.stage is MachineStage.JOINED
        if pool and (machine.stage is MachineStage.STARTING or (joined and not queues)):
            pool.back_off(machine, state.now, f"{machine.id} was {instance.note or 'recalled'}")
        if machine.stage is not MachineStage.RETURNING:
            machine = state.put(replace(machine, leave_by_ns=instance.ends_ns))
            close(state, machine, instance.note or "recalled by its provider")
    elif node := state.nodes.get(machine.id):
        sync_cordon(state, node)


def _adopt_or_terminate(
    state: ClusterState, pools: Pools, pool: Pool, instance: Instance, offer: Offer | None
) -> None:
    """An instance with no record is adopted if it is a named node that works, else terminated."""
    node = state.nodes.get(instance.machine)
    works = node and not node.silent and instance.state is InstanceState.HELD
    if not pool.spec.borrows and not (offer and works):
        return  # Someone switched the host on for a purpose of their own.
    if node and node.pool not in ("", pool.spec.name):
        return
    machine = Machine(
        instance.machine,
        pool.spec.name,
        request=pools.new_request(),
        offer=offer.name if offer else "",
        price_micro=pool.price_micro(offer or Offer("")),
        standing=offer is not None,
        seen=True,
        held=instance.state is InstanceState.HELD,
        handle=instance.handle,
    )
    advance(state, machine, MachineStage.STARTING)
    if node and offer and works:
        sync_cordon(state, state.put(replace(node, pool=machine.pool)))
    else:
        close(state, pools.machines[machine.id], "found without a record")
