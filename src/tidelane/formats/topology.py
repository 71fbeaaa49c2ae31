"""The matrix that `nvidia-smi topo -m` prints, as people paste and save it."""

import re
from pathlib import Path
from typing import NamedTuple

from tidelane.formats.text import MIB, place_of, read_text
from tidelane.model.errors import Problem, Refused
from tidelane.model.hardware import DeviceLink, Matrix

_ESCAPE = re.compile(r"\x1b?\[[0-9;]*m")
_GPU = re.compile(r"GPU(\d{1,4})")
_NVLINK = re.compile(r"NV([1-9]\d?)")
_CORES = re.compile(r"\d+(-\d+)?")
_LINKS = {
    "SYS": DeviceLink.SYSTEM,
    "SOC": DeviceLink.SYSTEM,
    "NODE": DeviceLink.NUMA_NODE,
    "PHB": DeviceLink.HOST_BRIDGE,
    "PXB": DeviceLink.PCIE_BRIDGES,
    "PIX": DeviceLink.PCIE_SWITCH,
}


class TopologyLine(NamedTuple):
    place: str
    words: list[str]

    def refused(self, message: str) -> Refused:
        return Refused(Problem(message, place=self.place))


class Topology(NamedTuple):
    links: Matrix
    numa: tuple[int, ...]
    """Empty if the matrix does not show it."""


def read_topology(path: Path) -> Topology:
    return parse_topology(read_text(path, MIB), place_of(path))


def parse_topology(text: str, place: str) -> Topology:
    lines = [
        TopologyLine(f"{place}:{number}", re.findall(r"[\w-]+", _ESCAPE.sub(" ", line).upper()))
        for number, line in enumerate(text.split("\n"), 1)
    ]
    of_gpus = [line for line in lines if line.words and _GPU.fullmatch(line.words[0])]
    header, *rows = of_gpus or [TopologyLine(place, [])]
    names = [word for word in header.words if _GPU.fullmatch(word)]
    if not names or "X" in header.words:
        raise header.refused('there is no header line. Save all of "nvidia-smi topo -m".')
    if names != [f"GPU{index}" for index in range(len(names))]:
        raise header.refused(f"the columns must be GPU0 to GPU{len(names) - 1}, in order.")
    matrix: list[tuple[int, ...]] = []
    for index, row in enumerate(rows):
        if index >= len(names) or row.words[0] != names[index]:
            wanted = names[index] if index < len(names) else "no more GPUs"
            raise row.refused(f"expected {wanted} here, as in the header, not {row.words[0]}.")
        matrix.append(_links(row, index, len(names)))
        for other in range(index):
            if matrix[index][other] != matrix[other][index]:
                raise row.refused(
                    f"it links GPU{index} to GPU{other} by {row.words[1 + other]}, but the row of "
                    f"GPU{other} says {rows[other].words[1 + index]}."
                )
    if len(rows) < len(names):
        raise (rows or [header])[-1].refused(
            f"the row of {names[len(rows)]} is missing after this."
        )
    return Topology(tuple(matrix), _numa(rows))


def _numa(rows: list[TopologyLine]) -> tuple[int, ...]:
    """GPUs with the same CPU and NUMA affinity share a socket, even where every link is `SYS`."""
    affinities = [tuple(word for word in row.words if _CORES.fullmatch(word)) for row in rows]
    sockets = list(dict.fromkeys(affinities))
    return tuple(map(sockets.index, affinities)) if all(affinities) and len(sockets) > 1 else ()


def _links(row: TopologyLine, index: int, gpus: int) -> tuple[int, ...]:
    cells = row.words[1 : 1 + gpus]
    if len(cells) < gpus:
        raise row.refused(f"it has {len(cells)} links, and the header has {gpus} GPUs.")
    links = []
    for column, cell in enumerate(cells):
        if (cell == "X") != (column == index):
            raise row.refused(f"X belongs under GPU{index} and nowhere else. Is a cell missing?")
        if bonded := _NVLINK.fullmatch(cell):
            links.append(DeviceLink.NVLINK + int(bonded[1]) - 1)
        elif cell == "X" or cell in _LINKS:
            links.append(int(_LINKS.get(cell, 0)))
        else:
            raise row.refused(f'"{cell}" is not a link. Expected NV# or {", ".join(_LINKS)}.')
    return tuple(links)
