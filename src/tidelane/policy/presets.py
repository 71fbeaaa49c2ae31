"""Named sizes, and filling in what a spec leaves out."""

from collections.abc import Iterable, Mapping
from typing import Any

from tidelane.model.errors import Problem, Refused, suggestion
from tidelane.model.hardware import Hardware
from tidelane.model.specs.governance import PresetSpec
from tidelane.model.specs.parsing import revised
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.model.units import GIB, counted, format_milli, format_size

SIZES = (1, 2, 4, 8)
CPU_MILLI_PER_GPU = 8000
MEMORY_MIB_PER_GPU = 64 * GIB


def presets_for(declared: Iterable[PresetSpec], fleet: Iterable[Hardware]) -> dict[str, PresetSpec]:
    """The built-in sizes shrink on a fleet that has no node with that much beside each GPU."""
    kinds = [kind for kind in fleet if kind.devices]
    presets = {}
    for gpus in SIZES:
        able = [kind for kind in kinds if len(kind.devices) >= gpus]
        # A quarter of a node's memory is left for its system, and for what is offloaded to it.
        shares = [
            (
                min(kind.cpu_milli // len(kind.devices), CPU_MILLI_PER_GPU),
                min(kind.memory_mib * 3 // 4 // len(kind.devices), MEMORY_MIB_PER_GPU),
            )
            for kind in able
        ]
        cpu_milli, memory_mib = max(shares, default=(CPU_MILLI_PER_GPU, MEMORY_MIB_PER_GPU))
        fields = {
            "name": f"gpu-{gpus}",
            "description": f"{counted(gpus, 'GPU')} of any model (built in)",
            "gpu": gpus,
            "cpu": format_milli(cpu_milli * gpus),
            "memory": format_size(memory_mib * gpus),
        }
        presets[f"gpu-{gpus}"] = PresetSpec.model_validate(fields)
    return presets | {preset.name: preset for preset in declared}


def sized(spec: WorkloadSpec, presets: Mapping[str, PresetSpec]) -> WorkloadSpec:
    if spec.preset is None:
        return spec
    if spec.preset not in presets:
        message = f'there is no preset "{spec.preset}". {suggestion(spec.preset, presets)}'
        raise Refused(Problem(message, "preset"))
    return completed(spec, presets[spec.preset].written())


def completed(spec: WorkloadSpec, defaults: Mapping[str, Any]) -> WorkloadSpec:
    """What its author wrote wins; in mappings such as `labels`, key by key."""
    given, missing = spec.written(), {}
    for field, value in defaults.items():
        if isinstance(value, dict) and isinstance(given.get(field), dict):
            missing[field] = value | given[field]
        elif field in type(spec).model_fields and field not in given:
            missing[field] = value
    filled = revised(spec, **missing) if missing else spec
    assert isinstance(filled, WorkloadSpec)
    return filled
