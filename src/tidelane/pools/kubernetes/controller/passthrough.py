"""GPUs that a node passes through to virtual machines.

They are bound to VFIO and not to a GPU driver, so no agent sees them and no container can use them.
All that is known of them is a count under an extended resource. Their numbers are Tidelane's own:
a virtual machine keeps its request, and the kubelet chooses the cards.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from tidelane.model.amounts import Gpus
from tidelane.model.errors import Refused
from tidelane.model.hardware import PASSTHROUGH, Device, known_memory_mib, vendor_of
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.objects import Node, Pod, milli

_RUNS_KUBEVIRT = "kubevirt.io/schedulable"
_WHOLE_CARD = re.compile(r"(?:nvidia|amd)\.com/(?!gpu|mig-)(?!.*[-_]\d+[ABCQ]$)([\w.-]{1,59})")
"""A name that ends like A10-12Q is that of a vGPU."""


def kinds_on(node: Node, declared: Mapping[str, str]) -> dict[str, Device]:
    """By resource: those that the pool declares, and those whose name tells the model."""
    kinds = {}
    for resource in sorted(node.status.capacity):
        named = _RUNS_KUBEVIRT in node.metadata.labels and _WHOLE_CARD.fullmatch(resource)
        model = declared.get(resource) or (named[1] if named else "")
        if model and (memory_mib := known_memory_mib(model)):
            kinds[resource] = Device(f"{model}{PASSTHROUGH}", memory_mib, vendor=vendor_of(model))
    return kinds


def devices_on(
    node: Node,
    kinds: Mapping[str, Device],
    foreign_pods: Sequence[Pod],
    known: Sequence[Device],
    booked: Collection[int],
) -> Iterator[Device]:
    """`booked` are places in `known`. Whatever the node reports, those stay with their machines."""
    for resource, kind in kinds.items():
        places = [place for place, device in enumerate(known) if device.model == kind.model]
        ours = {number for number, place in enumerate(places) if place in booked}
        count = max(milli(node.status.capacity[resource]) // 1000, max(ours, default=-1) + 1)
        causes = [_given_to(p) for p in foreign_pods for _ in range(p.count(resource))]
        causes += ["not offered by the node's device plug-in"] * (count - node.count(resource))
        others = (number for number in reversed(range(count)) if number not in ours)
        withheld = dict(zip(others, causes, strict=False))
        yield from (replace(kind, withheld=withheld.get(number, "")) for number in range(count))


def request_for(needs: Mapping[str, int], kinds: Mapping[str, Device]) -> Gpus | None:
    """What pods with these needs, in thousandths, ask of such GPUs."""
    asked = [resource for resource in (label_keys.GPU, *kinds) if needs.get(resource)]
    if len(asked) > 1:
        raise Refused(f"it asks for both {asked[0]} and {asked[1]}. Use one kind of GPU.")
    return next((Gpus(needs[r], (kinds[r].model.upper(),)) for r in asked if r in kinds), None)


def _given_to(pod: Pod) -> str:
    if machine := pod.virtual_machine:
        return f"given to the virtual machine {pod.metadata.namespace}/{machine.name}"
    return f"given to the pod {pod.metadata.namespace}/{pod.name}"
