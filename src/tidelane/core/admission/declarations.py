"""Specs that describe the fleet and its rules, and are not work."""

from collections.abc import Sequence

from msgspec.structs import replace

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.errors import NotFound, Problem, Refused, suggestion
from tidelane.model.hardware import Device, Hardware, known_memory_mib, vendor_of
from tidelane.model.records import Declaration
from tidelane.model.specs.base import Spec
from tidelane.model.specs.node import NodeSpec
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.units import counted


def declare(state: ClusterState, spec: Spec, owner: str) -> str:
    """Returns what became of it: created, updated or unchanged."""
    before = state.declarations.get(f"{spec.type}/{spec.name}")
    if before and before.spec.model_dump() == spec.model_dump():
        return "unchanged"
    state.put(Declaration(f"{spec.type}/{spec.name}", spec, owner))
    if isinstance(spec, NodeSpec):
        overlay(Hardware(), spec)
        _describe_nodes_anew(state)
    return "updated" if before else "created"


def undeclare(state: ClusterState, kind: str, name: str) -> None:
    if not (declaration := state.declarations.get(f"{kind}/{name}")):
        raise NotFound(f'there is no {kind} "{name}".')
    if kind == "queue":
        users = sum(w.spec.queue == name and not w.outcome for w in state.workloads.values())
        if users and name != "default":
            raise Refused(f"queue {name} has {counted(users, 'workload')}. Cancel them first.")
        if children := [queue.name for queue in state.declared(QueueSpec) if queue.parent == name]:
            raise Refused(f"queue {name} is the parent of {', '.join(children)}. Move them first.")
    state.drop(declaration)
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


def described(state: ClusterState, name: str, found: Hardware) -> Hardware:
    """A node's hardware with the facts declared for its group, and then for itself."""
    group, _, number = name.rpartition("-")
    for key in (group, name):
        spec = declaration.spec if (declaration := state.declarations.get(f"node/{key}")) else None
        if isinstance(spec, NodeSpec):
            in_group = number.isdecimal() and int(number) < (spec.count or 0)
            if in_group if key == group else spec.count is None:
                found = overlay(found, spec)
    return found


def overlay(found: Hardware, spec: NodeSpec) -> Hardware:
    devices = found.devices
    if spec.gpu and not devices:
        model = spec.gpu.models[0] if spec.gpu.models else "GPU"
        memory_mib = spec.gpu_memory or known_memory_mib(model)
        if memory_mib is None:
            message = f'the memory of a {model} is not known. Add "gpu_memory: 80GiB" or its size.'
            raise Refused(Problem(message, "gpu"))
        devices = (Device(model, memory_mib, vendor=vendor_of(model)),) * spec.gpu.count
    elif spec.gpu_memory:
        devices = tuple(replace(device, memory_mib=spec.gpu_memory) for device in devices)
    if spec.links and spec.gpu and len(spec.links) != spec.gpu.count:
        message = f"it shows {len(spec.links)} GPUs, and the node has {spec.gpu.count}."
        raise Refused(Problem(message, "topology"))
    return replace(
        found,
        devices=devices,
        cpu_milli=found.cpu_milli if spec.cpu is None else spec.cpu,
        memory_mib=found.memory_mib if spec.memory is None else spec.memory,
        links=spec.links if spec.links and len(spec.links) == len(devices) else found.links,
        labels=tuple(sorted((dict(found.labels) | spec.labels).items())),
        resources=tuple(sorted((dict(found.resources) | spec.resources).items())),
    )


def keeping_used_devices(state: ClusterState, name: str, hardware: Hardware) -> Hardware:
    """A device that has vanished under running work stays listed, as faulty, while it is booked."""
    info = state.node_infos.get(name)
    used = [index for a in info.allocations.values() for index in a.devices] if info else []
    if not info or max(used, default=-1) < len(hardware.devices):
        return hardware
    missing = info.node.hardware.devices[len(hardware.devices) : max(used) + 1]
    gone = tuple(replace(device, fault="it is no longer there") for device in missing)
    return replace(hardware, devices=hardware.devices + gone, links=())


def _describe_nodes_anew(state: ClusterState) -> None:
    for node in list(state.nodes.values()):
        hardware = keeping_used_devices(state, node.id, described(state, node.id, node.found))
        state.put(replace(node, hardware=hardware))
