"""Pools and their machines, in plain words."""

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pools import Pool, Pools
from tidelane.model.amounts import MAX_SPAN
from tidelane.model.fleet import Machine, MachineStage, Offer
from tidelane.model.fleet_views import MachineView, PoolView, PrepaidView
from tidelane.model.records import Workload
from tidelane.model.units import NEVER, SECOND, roughly


def pool_views(state: ClusterState) -> list[PoolView]:
    pools = state.pools
    deleted = {m.pool: Pool(m.last_spec) for m in pools.machines.values() if m.last_spec}
    return [_view(state, pools, pool) for _, pool in sorted((deleted | pools.by_name).items())]


def awaited_node(state: ClusterState, workload: Workload) -> str:
    """Why a pending workload waits, if that is for a pool's node; else empty."""
    machine = state.pools.awaited.get(workload.id)
    return f"waits for a node that is on its way from the pool {machine.pool}" if machine else ""


def choice_of_pool(state: ClusterState, workload: Workload) -> str:
    """Why the node that it waits for comes from where it does, as the end of a sentence."""
    machine = state.pools.awaited.get(workload.id)
    return f"; the node was asked for as {machine.choice}" if machine and machine.choice else ""


def _view(state: ClusterState, pools: Pools, pool: Pool) -> PoolView:
    spec, machines = pool.spec, pools.machines_of(pool.spec.name)
    condition, reason = _condition(state, pool, machines)
    if spec.name not in pools.by_name:
        condition, reason = "deleting", "its nodes are being given back"
    return PoolView(
        name=spec.name,
        provider=spec.provider,
        state=condition,
        reason=reason,
        nodes=sum(info.open and info.node.pool == spec.name for info in state.node_infos.values()),
        least=spec.nodes.min,
        most=None if spec.nodes.max == MAX_SPAN else spec.nodes.max,
        price=spec.price,
        hourly_cost=sum(m.gpus * m.price_micro for m in machines if m.held) / 10**6,
        machines=[_machine_view(machine) for machine in machines],
        prepaid=[_prepaid_view(pools, pool, offer) for offer in pool.offers or () if offer.prepaid],
    )


def _condition(state: ClusterState, pool: Pool, machines: list[Machine]) -> tuple[str, str]:
    if pool.failure or pool.trouble:
        return "troubled", pool.failure or pool.trouble
    if backing_off := [s for s in pool.backoffs.values() if s.until_ns > state.now]:
        last = max(backing_off, key=lambda backoff: backoff.until_ns)
        again = roughly(last.until_ns - state.now)
        return "troubled", f"{last.reason.rstrip('.')}; it may be tried again in {again}"
    if pool.offers is None and pool.spec.elastic:
        return "connecting", "its provider has not answered yet"
    return "ready", "at its limit" if len(machines) >= pool.spec.nodes.max else ""


def _machine_view(machine: Machine) -> MachineView:
    returning = machine.stage is MachineStage.RETURNING
    return MachineView(
        name=machine.id,
        state="terminating" if returning else machine.stage.value,
        reason=machine.note,
        kind=machine.offer,
        provider_id=machine.handle,
        gpus=machine.gpus,
        price=machine.price_micro / 10**6,
        since=machine.since_ns / SECOND,
        prepaid=machine.prepaid,
        choice=machine.choice,
    )


def _prepaid_view(pools: Pools, pool: Pool, offer: Offer) -> PrepaidView:
    return PrepaidView(
        kind=offer.name,
        held=sum(machine.offer == offer.name for machine in pools.machines_of(pool.spec.name)),
        left=pools.prepaid_left(pool.spec.name, offer),
        starts_at=offer.starts_ns / SECOND or None,
        ends_at=None if offer.ends_ns == NEVER else offer.ends_ns / SECOND,
    )
