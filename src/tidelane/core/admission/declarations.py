"""Specs that describe the fleet and its rules, and are not work."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from tidelane.core.admission.advance_reservations import check_queue_is_unreserved, reserve
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_specs import described, keeping_used_devices, overlay
from tidelane.model.errors import NotFound, Problem, Refused, suggestion
from tidelane.model.hardware import Hardware
from tidelane.model.identity import KUBERNETES
from tidelane.model.records import Declaration
from tidelane.model.specs.base import Spec
from tidelane.model.specs.node import NodeSpec
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.reservation import ReservationSpec
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.model.states import Entitlement
from tidelane.model.units import counted


def declare(state: ClusterState, spec: Spec, owner: str) -> str:
    """Returns what became of it: created, updated or unchanged."""
    before = state.declarations.get(f"{spec.type}/{spec.name}")
    if before and before.spec.model_dump() == spec.model_dump():
        if owner == KUBERNETES.user != before.owner:  # So that it goes when its resource does.
            state.put(replace(before, owner=owner))
        return "unchanged"
    state.put(Declaration(f"{spec.type}/{spec.name}", spec, owner))
    if isinstance(spec, ReservationSpec):
        reserve(state, spec)
    if isinstance(spec, NodeSpec):
        overlay(Hardware(), spec)
        _describe_nodes_anew(state)
    if before and isinstance(spec, QueueSpec):
        # They were earned under guarantees that may no longer hold.
        for allocation in [each for each in state.allocations.values() if each.entitlement]:
            state.put(replace(allocation, entitlement=Entitlement.NONE))
    return "updated" if before else "created"


def undeclare(state: ClusterState, kind: str, name: str) -> None:
    if not (declaration := state.declarations.get(f"{kind}/{name}")):
        raise NotFound(f'there is no {kind} "{name}".')
    if kind == "queue":
        check_queue_is_unreserved(state, name)
        if name != "default" and (users := _active(state, lambda spec: spec.queue == name)):
            raise Refused(f"queue {name} has {counted(users, 'workload')}. Cancel them first.")
        if children := [queue.name for queue in state.declared(QueueSpec) if queue.parent == name]:
            raise Refused(f"queue {name} is the parent of {', '.join(children)}. Move them first.")
    if kind == "dataset" and (users := _active(state, lambda spec: name in spec.data)):
        raise Refused(f"dataset {name} is read by {counted(users, 'workload')}. Cancel them first.")
    state.drop(declaration)
    if kind == "reservation":
        state.drop(state.advance_reservations.all[name])
    if kind == "node":
        _describe_nodes_anew(state)


def check_declarations(state: ClusterState, specs: Sequence[Spec]) -> list[Problem]:
    """Faults that show only when all the specs of a request are in place."""
    problems = []
    for document, spec in enumerate(specs):
        if isinstance(spec, QueueSpec) and spec.parent:
            parents = {queue.name: queue.parent for queue in state.declared(QueueSpec)}
            line = [spec.name]
            while (parent := parents.get(line[-1])) and parent not in line:
                line.append(parent)
            if spec.parent not in parents:
                message = f'there is no queue "{spec.parent}". {suggestion(spec.parent, parents)}'
                problems.append(Problem(message, "parent", document))
            elif parent == spec.name:
                message = f"the parents form a ring: {' > '.join([*line, parent])}. Break it."
                problems.append(Problem(message, "parent", document))
    return problems


def _active(state: ClusterState, counts: Callable[[WorkloadSpec], bool]) -> int:
    ending = {id_ for id_, array in state.arrays.items() if array.template.outcome}
    made = (w for w in state.workloads.values() if not (w.outcome or w.array in ending))
    arrays = (array for array in state.arrays.values() if array.id not in ending)
    return sum(counts(w.spec) for w in made) + sum(
        a.size - a.made for a in arrays if counts(a.template.spec)
    )


def _describe_nodes_anew(state: ClusterState) -> None:
    for node in list(state.nodes.values()):
        hardware = keeping_used_devices(state, node.id, described(state, node.id, node.found))
        state.put(replace(node, hardware=hardware))
