"""Tables for people and JSON for programs."""

import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import msgspec
import typer

from tidelane.model.units import SECOND, roughly

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    **dict.fromkeys(("running", "succeeded", "ready"), "green"),
    **dict.fromkeys(("pending", "starting", "stopping", "draining"), "yellow"),
    **dict.fromkeys(("paused", "offloaded"), "cyan"),
    **dict.fromkeys(("failed", "lost", "silent"), "red"),
}


def plain(value: object) -> str:
    """Text that a terminal shows and does not obey."""
    text = "" if value is None else str(value)
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_json(data: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(data), indent=2).decode())


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> None:
    """One line for each row, never wrapped or cut, so that grep and awk work on it."""
    lines = [list(head), *([plain(cell) or "-" for cell in row] for row in rows)]
    if len(lines) == 1:
        print(empty)
        return
    widths = [max(len(line[column]) for line in lines) for column in range(len(head))]
    for line in lines:
        cells = [cell.ljust(width) for cell, width in zip(line, widths, strict=True)]
        if sys.stdout.isatty():
            cells = [typer.style(c, _COLOURS.get(c.strip()), bold=line is lines[0]) for c in cells]
        print("  ".join(cells).rstrip())


def print_facts(facts: Mapping[str, object]) -> None:
    width = max(map(len, facts)) + 1
    for name, value in facts.items():
        if value not in (None, ""):
            print(f"{name + ':':{width}}  {plain(value)}")


def gpus_text(gpus: Mapping[str, Sequence[int]], emulated: bool = False) -> str:
    places = [f"{node}:{','.join(map(str, ids))}" if ids else node for node, ids in gpus.items()]
    shown = " ".join(places[:4]) + (f" +{len(places) - 4} nodes" if len(places) > 4 else "")
    if gpus and not any(gpus.values()):
        return f"none, on {shown}"
    return f"{shown} (emulated)" if emulated else shown


def age(since_s: float) -> str:
    return roughly(int((time.time() - since_s) * SECOND))


def clock(at_s: float | None) -> str:
    return "" if at_s is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at_s))
