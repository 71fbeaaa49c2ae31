"""What nodes draw: as NVML measures it, or else as their specs declare."""

from typing import Literal, NamedTuple

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.specs.node import NodeSpec, PowerFields
from tidelane.model.states import STAGE_RESOURCES

Source = Literal["nvml", "declared", "unknown"]


class Rating(NamedTuple):
    idle: float
    busy: float
    off: float


class Draw(NamedTuple):
    watts: float
    source: Source
    """NVML sees only the GPUs, while a declared figure is for the whole node."""
    off: bool = False
    saved_watts: float = 0
    """What it would draw beyond this if it were on and idle."""


def rating_of(state: ClusterState, node: str, pool: str) -> Rating | None:
    """Each figure is from the node's own spec, or else its group's, or else its pool's."""
    group, _, number = node.rpartition("-")
    specs: list[PowerFields] = []
    for key in (f"node/{node}", f"node/{group}", f"pool/{pool}"):
        spec = declaration.spec if (declaration := state.declarations.get(key)) else None
        if isinstance(spec, NodeSpec) and spec.name == group:
            specs += [spec] if number.isdecimal() and int(number) < (spec.count or 0) else []
        elif isinstance(spec, PowerFields):
            specs.append(spec)
    idle = next((spec.idle_watts for spec in specs if spec.idle_watts is not None), None)
    if idle is None:
        return None
    busy = next((spec.busy_watts for spec in specs if spec.busy_watts is not None), idle)
    return Rating(idle, busy, next((s.off_watts for s in specs if s.off_watts is not None), 0))


def draws(state: ClusterState) -> dict[str, Draw]:
    """Of every node that is heard from, and every own host whose power is managed."""
    pools = state.pools
    found = {
        name: _draw_when_on(state, name) for name, node in state.nodes.items() if not node.silent
    }
    for pool in pools.by_name.values():
        on = {name for name in pool.spec.switched if name in pools.machines or name not in pool.off}
        for name in pool.spec.switched - found.keys():
            rating = rating_of(state, name, pool.spec.name)
            if rating is None:
                found[name] = Draw(0, "unknown", off=name not in on)
            elif name in on:
                found[name] = Draw(rating.idle, "declared")
            else:
                found[name] = Draw(rating.off, "declared", True, rating.idle - rating.off)
    return found


def _draw_when_on(state: ClusterState, name: str) -> Draw:
    info = state.node_infos[name]
    measured = [d.power_mw for d in state.device_loads.get(name, ()) if d.power_mw is not None]
    if measured:
        return Draw(sum(measured) / 1000, "nvml")
    if (rating := rating_of(state, name, info.node.pool)) is None:
        return Draw(0, "unknown")
    working = [a for a in info.allocations.values() if STAGE_RESOURCES[a.stage].now.compute]
    cards = len(info.node.hardware.devices)
    share = len({i for a in working for i in a.devices}) / cards if cards else bool(working)
    return Draw(rating.idle + (rating.busy - rating.idle) * share, "declared")
