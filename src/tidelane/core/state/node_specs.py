"""A node's hardware as it is scheduled: what its agent found, with declared facts laid over it."""

from msgspec.structs import replace

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.errors import Problem, Refused
from tidelane.model.hardware import Device, Hardware, known_memory_mib, vendor_of
from tidelane.model.specs.node import NodeSpec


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
    if spec.numa and len(spec.numa) == len(devices):
        devices = tuple(replace(d, numa=numa) for d, numa in zip(devices, spec.numa, strict=True))
    if spec.links and spec.gpu and len(spec.links) != spec.gpu.count:
        message = f"it shows {len(spec.links)} GPUs, and the node has {spec.gpu.count}."
        raise Refused(Problem(message, "topology"))
    return replace(
        found,
        devices=devices,
        cpu_milli=found.cpu_milli if spec.cpu is None else spec.cpu,
        memory_mib=found.memory_mib if spec.memory is None else spec.memory,
        cache_mib=found.cache_mib if spec.cache is None or found.moves_no_data else spec.cache,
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
