"""Lists of nodes and pods, in the columns of Alibaba's GPU cluster trace of 2023."""

from pathlib import Path
from typing import NamedTuple

from tidelane.formats.job_traces import within
from tidelane.formats.tables import Column, Table, read_table
from tidelane.formats.text import MIB
from tidelane.model.amounts import MAX_GPUS_PER_NODE
from tidelane.model.errors import Problem, Refused
from tidelane.model.hardware import Device, Hardware, known_memory_mib
from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import check_name
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import GIB, WHOLE_GPU

MAX_FILE_BYTES = 64 * MIB
_KNOWN = ("sn", "name", "cpu_milli", "memory_mib", "gpu", "num_gpu")
UNKNOWN_CARD_MIB = 32 * GIB
"""Pods ask for shares of a card, so the size of a model that nobody knows decides nothing."""


class Pod(NamedTuple):
    name: str
    spec: Spec
    """Shared by all the pods that ask for the same, whatever their names."""


def read_nodes(path: Path) -> dict[str, Hardware]:
    table = read_table(path, MAX_FILE_BYTES, _KNOWN)
    names, models = table.need("sn", "name"), table.find("model")
    gpus = within(table.need("gpu", "num_gpu"), MAX_GPUS_PER_NODE)
    nodes: dict[str, Hardware] = {}
    for row, (cpu_milli, memory_mib) in enumerate(_hosts(table)):
        if (name := _name(names, row)) in nodes:
            raise names.refuse(row, f"there is another node {name} above. Rename one.")
        model = (models.cells[row].upper() if models else "") or "GPU"
        device = Device(model, known_memory_mib(model) or UNKNOWN_CARD_MIB)
        nodes[name] = Hardware((device,) * int(gpus[row]), cpu_milli, memory_mib)
    return nodes


def read_pods(path: Path) -> list[Pod]:
    table = read_table(path, MAX_FILE_BYTES, _KNOWN)
    names, models = table.need("name"), table.find("gpu_spec")
    counts = within(table.need("num_gpu"), MAX_GPUS_PER_NODE)
    shares = within(column, WHOLE_GPU) if (column := table.find("gpu_milli")) else None
    specs: dict[tuple[object, ...], Spec] = {}
    pods = []
    for row, (cpu_milli, memory_mib) in enumerate(_hosts(table)):
        gpus = shares[row] / WHOLE_GPU if shares and counts[row] == 1 else counts[row]
        fields = {
            "gpu": f"{models.cells[row] if models else ''}:{gpus:g}" if gpus else None,
            "cpu": f"{cpu_milli}m",
            "memory": f"{memory_mib}MiB",
        }
        if (key := tuple(fields.values())) not in specs:
            try:
                specs[key] = parse_spec({"type": "job", "name": "pod", **fields})
            except Refused as refusal:
                raise Refused(Problem(str(refusal), place=table.place(row))) from None
        pods.append(Pod(_name(names, row), specs[key]))
    return pods


def _hosts(table: Table) -> list[tuple[int, int]]:
    cpu, memory = (within(table.need(name), 10**9) for name in ("cpu_milli", "memory_mib"))
    return list(zip(map(int, cpu), map(int, memory), strict=True))


def _name(names: Column, row: int) -> str:
    try:
        return check_name(names.cells[row])
    except ValueError as error:
        raise names.refuse(row, str(error)) from None
