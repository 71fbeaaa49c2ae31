"""What draining a node would do to the work on it."""

from itertools import islice

from tidelane.core.explain.status import status_of
from tidelane.core.lifecycle.transitions import can_shrink, staying
from tidelane.core.placement.feasibility import suits
from tidelane.core.placement.lending import stop_by_ns
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import fits
from tidelane.model.drains import DrainEffect, DrainPlan
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import LEAVING, Stage
from tidelane.model.units import HOUR, SECOND, WHOLE_GPU


def drain_plan(state: ClusterState, node: str, now_ns: int, deadline_ns: int) -> DrainPlan:
    there = state.node_infos[node].allocations.values()
    started = (a for a in there if a.stage not in LEAVING and a.stage is not Stage.NOMINATED)
    by_workload = {allocation.workload: allocation for allocation in started}
    effects = [_effect(state, each, now_ns, deadline_ns) for each in by_workload.values()]
    effects.sort(key=lambda effect: (-effect.unsaved_gpu_hours, effect.name))
    return DrainPlan(node, effects, sum(effect.unsaved_gpu_hours for effect in effects))


def _effect(state: ClusterState, member: Allocation, now_ns: int, deadline_ns: int) -> DrainEffect:
    workload, gang = state.workloads[member.workload], staying(state, member)
    action, unsaved_ns, notes = "evicted", 0, []
    if workload.is_service:
        action = "replaced"
    elif member.ends_ns <= stop_by_ns(state, workload, deadline_ns):
        action = "ends"
    elif can_shrink(state, member, len(gang)):
        action = "shrunk"
    else:
        saved_ns = max(each.saved_ns for each in gang)
        computed_until_ns = member.since_ns if member.stage is Stage.USER_PAUSED else now_ns
        unsaved_ns = min(each.unsaved_ns(computed_until_ns) for each in gang)
        notes += ["it has reported no checkpoint"] if saved_ns <= member.started_ns else []
        notes += [f"it stops on all its {len(gang)} nodes"] if len(gang) > 1 else []
        notes += ["its owner has paused it"] if workload.held else []
    if action != "ends" and workload.spec.preemption == "never":
        notes.append('it says "preemption: never"')
    if action in ("evicted", "replaced") and not _has_other_nodes(state, workload, member.node):
        notes.append("no other open node can hold it")
    gpus = len(gang) * len(member.devices) * (member.shape.milli or WHOLE_GPU) / WHOLE_GPU
    return DrainEffect(
        id=workload.id,
        name=workload.name,
        owner=workload.owner,
        state=status_of(state, workload)[0],
        action=action,
        unsaved_seconds=unsaved_ns / SECOND,
        unsaved_gpu_hours=gpus * unsaved_ns / HOUR,
        notes=notes,
    )


def _has_other_nodes(state: ClusterState, workload: Workload, drained: str) -> bool:
    others = (info for name, info in state.node_infos.items() if name != drained)
    large = (info for info in others if fits(info.empty, info.node.hardware, workload.shape))
    suited = (info for info in large if suits(state, info, workload))
    return any(islice(suited, workload.spec.nodes.min - 1, None))
