"""What a partition's nodes are like, and so what a pilot asks for on each."""

import re
from dataclasses import dataclass, replace

from tidelane.model.errors import TidelaneError
from tidelane.model.hardware import Device, Hardware, known_memory_mib, model_words, vendor_of
from tidelane.model.specs.pool_slurm import SlurmPoolSpec
from tidelane.model.units import GIB
from tidelane.pools.slurm.scontrol import records_in

SINFO = ("sinfo", "--noheader", "--all", "--exact", "--format=%P|%D|%c|%m|%G|%N")
_GPUS = re.compile(r"(?:\A|,)gpu(?::([^:,(]+))?:(\d+)")
_GUESSED_CARD_MIB = 80 * GIB
"""For a model that Slurm does not name. The first pilot to join tells the truth."""


@dataclass(frozen=True)
class NodeType:
    nodes: int
    cpus: int
    memory_mib: int
    gpu_type: str
    gpus: int
    hosts: str
    """A hostlist."""


@dataclass(frozen=True)
class PilotRequest:
    options: list[str]
    """For sbatch."""
    hardware: Hardware


def node_types_in(sinfo: str, partition: str | None) -> list[NodeType]:
    """The most numerous first."""
    kinds, known = [], set()
    for line in sinfo.splitlines():
        if row := re.fullmatch(
            r"(\S+?)(\*?)\|(\d+)\|(\d+)\+?\|(\d+)\+?\|(.*)\|(\S*)", line.strip()
        ):
            known.add(row[1])
            if row[1] in partition.split(",") if partition else row[2]:
                for gpu_type, gpus in _GPUS.findall(row[6]) or [("", "0")]:
                    kinds.append(
                        NodeType(int(row[3]), int(row[4]), int(row[5]), gpu_type, int(gpus), row[7])
                    )
    if not kinds:
        missing = f'partition "{partition}"' if partition else "default partition"
        raise TidelaneError(
            f"Slurm has no {missing}. Set partition to one of: {', '.join(sorted(known))}."
        )
    return sorted(kinds, key=lambda kind: (not kind.gpus, -kind.nodes))


def type_for(spec: SlurmPoolSpec, kinds: list[NodeType]) -> NodeType:
    models = spec.gpu.models if spec.gpu else ()
    fitting = [
        kind
        for kind in kinds
        if kind.gpus >= (spec.gpu.count if spec.gpu else 0)
        if not (models and kind.gpu_type) or not model_words(kind.gpu_type).isdisjoint(models)
    ]
    if not fitting:
        assert spec.gpu
        have = sorted({f"{k.gpu_type}:{k.gpus}".lstrip(":") for k in kinds if k.gpus}) or ["none"]
        raise TidelaneError(
            f"the partition has no gpu: {spec.gpu.written()}. Slurm lists {', '.join(have)}."
        )
    return fitting[0]


def without_reserved(kind: NodeType, scontrol: str) -> NodeType:
    """sinfo counts the cores and memory that a node keeps for its system, which no job can have."""
    nodes = records_in(scontrol)
    cpus = [int(node["CPUEfctv"]) for node in nodes if "CPUEfctv" in node]
    kept_mib = max((int(node.get("MemSpecLimit", 0)) for node in nodes), default=0)
    return replace(kind, cpus=min([kind.cpus, *cpus]), memory_mib=kind.memory_mib - kept_mib)


def request_for(spec: SlurmPoolSpec, kind: NodeType) -> PilotRequest:
    """Unless the spec says otherwise: all of a node's GPUs, and their share of the rest."""
    models = spec.gpu.models if spec.gpu else ()
    gpus = spec.gpu.count if spec.gpu else kind.gpus
    parts, whole = (gpus, kind.gpus) if gpus else (1, kind.cpus if kind.gpus else 1)
    cpus = -(-spec.cpu // 1000) if spec.cpu else max(kind.cpus * parts // whole, 1)
    # Some sites keep memory for the system by a limit on jobs, which no node shows.
    memory_mib = spec.memory or kind.memory_mib * parts * 9 // (whole * 10)
    options = [f"--cpus-per-task={cpus}", *([f"--mem={memory_mib}M"] if memory_mib else [])]
    if gpus:
        options.append(f"--gres={':'.join(filter(None, ('gpu', kind.gpu_type, str(gpus))))}")
    model = kind.gpu_type.upper() or (models[0] if models else "GPU")
    card = Device(
        model,
        spec.gpu_memory or known_memory_mib(model) or _GUESSED_CARD_MIB,
        vendor=vendor_of(model),
    )
    return PilotRequest(options, Hardware((card,) * gpus, cpus * 1000, memory_mib))
