"""Getting room for a workload: free room if there is any, else from those that it may displace."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from tidelane.core.lifecycle.transitions import Placement, allocate, transition
from tidelane.core.placement.search import find_placements, suits
from tidelane.core.preemption.cost import price
from tidelane.core.preemption.policy import PreemptionPolicy, Returning
from tidelane.core.preemption.search import (
    Plan,
    displace_for,
    make_room,
    plan_on,
    settle_quota,
)
from tidelane.core.provisioning.rent_or_preempt import rather_rents
from tidelane.core.quota.limits import admission_hold_on
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import Free, book, overdraws, take
from tidelane.model.records import Allocation, Workload
from tidelane.model.shape import Shape
from tidelane.model.states import EVERYTHING, IN_TRANSIT, STAGE_RESOURCES, Stage


def start(
    state: ClusterState, workload: Workload, ranks: Sequence[int], excluded: Collection[str] = ()
) -> bool:
    """Seat these members of a gang, or this one replica. Nothing changes unless all fit."""
    if admission_hold_on(state, workload) or state.earmarks.against(workload):
        return False
    if placements := find_placements(state, workload, len(ranks), excluded):
        allocate(state, workload, ranks, placements, Stage.STARTING)
        return True
    return start_by(PreemptionPolicy(state, workload), ranks, excluded)


def start_by(
    rights: PreemptionPolicy, ranks: Sequence[int], excluded: Collection[str] = ()
) -> bool:
    state, workload, mark = rights.state, rights.claimant, rights.state.mark()
    outcome = make_room(rights, len(ranks), excluded)
    if outcome is None or rather_rents(state, workload, price(outcome.victims)[1]):
        state.roll_back(mark)
        return False
    allocate(state, workload, ranks, outcome.placements, Stage.NOMINATED)
    return True


def start_in(
    state: ClusterState, workload: Workload, ranks: Sequence[int], placements: Sequence[Placement]
) -> bool:
    """Start on these very devices."""
    rights, plans = PreemptionPolicy(state, workload), []
    for placement in placements:
        info = state.node_infos.get(placement.node)
        if info is None or not suits(state, info, workload):
            return False
        plans.append(
            _plan_for(rights, info, placement, partial(_holds, info, workload.shape, placement))
        )
    if admission_hold_on(state, workload) or not _open_up(rights, placements, plans):
        return False
    allocate(state, workload, ranks, placements, Stage.NOMINATED)
    return True


def recall(state: ClusterState, unit: Sequence[Allocation]) -> bool:
    """Bring a paused or offloaded gang or replica back onto its own devices."""
    workload = state.workloads[unit[0].workload]
    rights = (
        PreemptionPolicy(state, workload) if workload.is_service else Returning(state, workload)
    )
    placements, plans = [], []
    for member in unit:
        info = state.node_infos[member.node]
        placements.append(Placement(member.node, member.devices))
        plans.append(_plan_for(rights, info, placements[-1], partial(_takes_back, info, member)))
        if plans[-1] is None:
            return False
    if not _open_up(rights, placements, plans):
        return False
    for member in unit:
        stage = Stage.RESTORE_PENDING if member.stage is Stage.OFFLOADED else Stage.UNPAUSE_PENDING
        transition(state, member, stage, member.cause)
    return True


def _plan_for(
    rights: PreemptionPolicy, info: NodeInfo, placement: Placement, holds: Callable[[Free], bool]
) -> Plan | None:
    if not info.open:
        return None
    others = info.allocations.values()
    in_the_way = [a for a in others if any(index in placement.devices for index in a.devices)]
    plan, shape = plan_on(rights, info, holds, in_the_way), rights.claimant.shape
    if plan is None and rights.claimant.is_service and (shape.cpu_milli or shape.memory_mib):
        return plan_on(rights, info, holds, others)
    return plan


def _open_up(
    rights: PreemptionPolicy, placements: Sequence[Placement], plans: Sequence[Plan | None]
) -> bool:
    mark = rights.state.mark()
    victims = [victim for plan in plans if plan for victim in plan.victims]
    if all(plans) and not rights.overreaches(victims):
        displace_for(rights, victims)
        if settle_quota(rights, placements) is not None:
            return True
    rights.state.roll_back(mark)
    return False


def _holds(info: NodeInfo, shape: Shape, placement: Placement, free: Free) -> bool:
    hardware = info.node.hardware
    if max(placement.devices, default=-1) >= len(hardware.devices):
        return False
    return not overdraws(free, take(free, hardware, shape, placement.devices))


def _takes_back(info: NodeInfo, member: Allocation, free: Free) -> bool:
    hardware = info.node.hardware
    without = book(free, hardware, member, STAGE_RESOURCES[member.stage].planned, -1)
    hold = IN_TRANSIT if member.stage is Stage.OFFLOADED else EVERYTHING
    return not overdraws(free, book(without, hardware, member, hold))
