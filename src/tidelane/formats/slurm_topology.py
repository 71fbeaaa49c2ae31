"""Slurm's network, from topology.conf or `scontrol show topology`, into labels for each node."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tidelane.formats.hostlists import MAX_HOSTS, expand
from tidelane.model.errors import Problem, Refused

MAX_FILE_BYTES = 4 << 20
_TIERS = ("leaf", "spine", "core")
_MAX_DEPTH = 16

Labels = dict[str, dict[str, str]]


@dataclass(frozen=True)
class _Line:
    place: str
    fields: dict[str, str]

    def refuse(self, message: str) -> Refused:
        return Refused(Problem(message, place=self.place))

    def names(self, key: str) -> list[str]:
        try:
            return expand(self.fields.get(key, "").replace("(null)", ""))
        except ValueError as error:
            raise self.refuse(str(error)) from None


def parse_topology(text: str, source: str) -> Labels:
    """A tree gives `leaf`, `spine`, `core`, `core-2`...; blocks give `block`, `block-16`...

    A node or switch with several parents is counted under the first.
    """
    labels: Labels = defaultdict(dict)
    switches, blocks, sizes = dict[str, _Line](), dict[str, _Line](), list[int]()
    for line in _lines(text, source):
        if name := line.fields.get("switchname") or line.fields.get("blockname"):
            named = switches if "switchname" in line.fields else blocks
            if named.setdefault(name, line) is not line:
                raise line.refuse(f"{name} is defined twice. Rename or remove one.")
        elif re.fullmatch(r"[1-9]\d{0,5}(,[1-9]\d{0,5})*", line.fields.get("blocksizes", "")):
            sizes = sorted(map(int, line.fields["blocksizes"].split(",")))[:_MAX_DEPTH]
        elif "aggregatedblock" not in line.fields:
            raise line.refuse("expected SwitchName=, BlockName= or BlockSizes= with its value.")
    parents: dict[str, str] = {}
    for name, line in switches.items():
        for child in line.names("switches"):
            if child not in switches:
                raise line.refuse(f"there is no switch {child}. Add a line for it.")
            parents.setdefault(child, name)
    for name, line in switches.items():
        above = _path(name, parents, line)
        # `scontrol` also lists the nodes of the upper switches.
        for node in () if line.names("switches") else line.names("nodes"):
            labels[node] = labels[node] or above.copy()
        _check_size(labels, line)
    for place, (name, line) in enumerate(blocks.items()):
        groups = {f"block-{size}": str(place // (size // sizes[0])) for size in sizes[1:]}
        for node in line.names("nodes"):
            labels[node] = {"block": name, **groups} | labels[node]
        _check_size(labels, line)
    return dict(labels)


def _lines(text: str, source: str) -> Iterator[_Line]:
    pending = ""
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        pending += raw.partition("#")[0].rstrip()
        if pending.endswith("\\"):
            pending = pending[:-1]
        elif pending.strip():
            words = "=".join(part.strip() for part in pending.split("=")).split()
            pairs = (word.partition("=") for word in words)
            yield _Line(f"{source}:{number}", {k.lower(): v.strip('"') for k, _, v in pairs})
            pending = ""


def _path(switch: str, parents: dict[str, str], line: _Line) -> dict[str, str]:
    path = [switch]
    while path[-1] in parents:
        path.append(parents[path[-1]])
        if len(path) > _MAX_DEPTH:
            raise line.refuse(f"the switches above {switch} form a loop. Check their Switches=.")
    return {_TIERS[i] if i < len(_TIERS) else f"core-{i - 1}": name for i, name in enumerate(path)}


def _check_size(labels: Labels, line: _Line) -> None:
    if len(labels) > MAX_HOSTS:
        raise line.refuse(f"it is above the limit of {MAX_HOSTS} nodes. Check its ranges.")
