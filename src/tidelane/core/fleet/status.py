"""Pools and their machines, in plain words."""

from tidelane.core.fleet.pools import Fleet, Pool
from tidelane.core.state.state import State
from tidelane.model.amounts import WIDEST_SPAN
from tidelane.model.fleet import Machine, MachineStage
from tidelane.model.fleet_views import MachineView, PoolView
from tidelane.model.records import Workload
from tidelane.model.units import SECOND, roughly


def pool_views(state: State) -> list[PoolView]:
    fleet = state.part(Fleet)
    deleted = {m.pool: Pool(m.last_spec) for m in fleet.machines.values() if m.last_spec}
    return [_view(state, fleet, pool) for _, pool in sorted((deleted | fleet.pools).items())]


def awaited_node(state: State, workload: Workload) -> str:
    """Why a pending workload waits, if that is for a pool's node; else empty."""
    pool = state.part(Fleet).awaited.get(workload.id)
    return f"waits for a node that is on its way from the pool {pool}" if pool else ""


def _view(state: State, fleet: Fleet, pool: Pool) -> PoolView:
    spec, machines = pool.spec, fleet.machines_of(pool.spec.name)
    condition, reason = _condition(state, pool, machines)
    if spec.name not in fleet.pools:
        condition, reason = "deleting", "its nodes are being given back"
    return PoolView(
        name=spec.name,
        provider=spec.provider,
        state=condition,
        reason=reason,
        nodes=sum(room.open and room.node.pool == spec.name for room in state.rooms.values()),
        least=spec.nodes.least,
        most=None if spec.nodes.most == WIDEST_SPAN else spec.nodes.most,
        price=spec.price,
        hourly_cost=sum(m.gpus * m.price_micro for m in machines if m.held) / 10**6,
        machines=[_machine_view(machine) for machine in machines],
    )


def _condition(state: State, pool: Pool, machines: list[Machine]) -> tuple[str, str]:
    if pool.failure or pool.trouble:
        return "troubled", pool.failure or pool.trouble
    if resting := [s for s in pool.setbacks.values() if s.until_ns > state.now]:
        last = max(resting, key=lambda setback: setback.until_ns)
        again = roughly(last.until_ns - state.now)
        return "troubled", f"{last.reason.rstrip('.')}; it may be tried again in {again}"
    if pool.offers is None and pool.spec.elastic:
        return "connecting", "its provider has not answered yet"
    return "ready", "at its limit" if len(machines) >= pool.spec.nodes.most else ""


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
    )
