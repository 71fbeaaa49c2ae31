"""Slurm's history, as `sacct` prints it, into a job trace."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tidelane.formats.slurm_units import parse_time
from tidelane.formats.tables import HEADER_WITHIN_ROWS, Column, Table, parse_table, plain_name
from tidelane.formats.traced_job import TracedJob
from tidelane.model.errors import Problem, Refused
from tidelane.model.units import MINUTE, SECOND, counted, format_duration, parse_size

log = logging.getLogger(__name__)
T = TypeVar("T")

EXPORT = (
    "sacct -a -X -P -S now-30days -o JobID,User,Submit,Start,Elapsed,Timelimit,NNodes,AllocTRES"
)
_IDS = ("JobID", "JobIDRaw")
_GPUS = ("AllocTRES", "ReqTRES", "AllocGRES", "ReqGRES")
_TELLTALES = (*_GPUS, "Elapsed", "ElapsedRaw", "NNodes", "AllocCPUS", "JobName", "Partition")
_READ = (*_IDS, *_TELLTALES, "User", "Submit", "Start", "End", "Timelimit", "AllocNodes")
_FREE_TEXT = ("submitline", "jobname", "constraints", "comment", "workdir")
_NO_ROW = re.compile(r"```|[|#\s]*\Z|[|#\s]*(?:Grand )?(?:Total|TOTAL|Sum):?(?:\||\Z)")
_START_UP_NS = 2 * MINUTE
"""Added to a limit that the job used up, since a simulation adds a cold start to its work."""


def read_sacct(text: str, source: str) -> list[TracedJob] | None:
    """The jobs that ran, without their steps. None if the text is not from sacct."""
    if not (table := _table(text, source)):
        return None
    ids = _need(table, *_IDS)
    _need(table, *_GPUS)
    steps = sum("." in id_ for id_ in ids.cells)
    rows = [row for row, id_ in enumerate(ids.cells) if "." not in id_]
    table = Table(source, [_only(c, rows) for c in table.columns], [table.lines[r] for r in rows])
    ids, submits, users = _need(table, *_IDS), _need(table, "Submit"), table.find("User")
    jobs = []
    for row, (submit_s, duration_s) in enumerate(
        zip(submits.times_s(), _durations(table), strict=True)
    ):
        if duration_s:
            gpus, fields = _resources(table, row)
            if limit_ns := _cell(table, row, _time, "Timelimit"):
                min_ns = -(-int(duration_s) * SECOND // MINUTE) * MINUTE + _START_UP_NS
                fields["max_duration"] = format_duration(max(limit_ns, min_ns))
            owner = users.cells[row] if users else ""
            jobs.append(TracedJob(ids.cells[row], submit_s, duration_s, gpus, fields, owner))
    if not jobs:
        found = f"{counted(steps, 'job step')} and {counted(len(rows), 'job')} that never ran"
        log.warning("%s: no job to simulate, only %s. Export it with: %s", source, found, EXPORT)
    return jobs


def _need(table: Table, *names: str) -> Column:
    if column := table.find(*names):
        return column
    message = f"it has no column {' or '.join(names)}. Export it with: {EXPORT}"
    raise Refused(Problem(message, place=table.source))


def _only(column: Column, rows: Sequence[int]) -> Column:
    cells, lines = [column.cells[row] for row in rows], [column.lines[row] for row in rows]
    return Column(column.name, cells, column.source, lines, column.separator)


def _cell(table: Table, row: int, parse: Callable[[str], T], *names: str) -> T | None:
    """The first of these columns that says something in this row."""
    for column in (c for name in names for c in table.columns if c.name == name.lower()):
        if (cell := column.cells[row]).endswith("+"):
            raise column.refuse(row, f'sacct cut "{cell}" short. Export it with: {EXPORT}')
        try:
            if cell and (value := parse(cell)):
                return value
        except ValueError as error:
            raise column.refuse(row, str(error)) from None
    return None


def _durations(table: Table) -> list[float | None]:
    if table.find("ElapsedRaw", "Elapsed"):
        return [
            _cell(table, row, _count, "ElapsedRaw")
            or (_cell(table, row, _time, "Elapsed") or 0) / SECOND
            for row in range(len(table.lines))
        ]
    starts, ends = _need(table, "Elapsed", "Start"), _need(table, "Elapsed", "End")
    spans = zip(starts.optional_times_s(), ends.optional_times_s(), strict=True)
    return [max(end - start, 0) if start and end else None for start, end in spans]


def _resources(table: Table, row: int) -> tuple[int, dict[str, Any]]:
    """Its GPUs in all, and its share of each node."""
    tres = _cell(table, row, _tres, "AllocTRES", "ReqTRES") or {}
    nodes = tres.get("node") or _cell(table, row, _count, "NNodes", "AllocNodes")
    typed = sum(count for name, count in tres.items() if name.startswith("gres/gpu:"))
    gpus = (
        tres.get("gres/gpu")
        or typed
        or _cell(table, row, _gres, "AllocGRES")
        or (_cell(table, row, _gres, "ReqGRES") or 0) * (nodes or 1)
    )
    if not nodes:
        return gpus, {}
    cpus = tres.get("cpu") or _cell(table, row, _count, "AllocCPUS") or 0
    each = {
        "gpu": -(-gpus // nodes),
        "cpu": -(-cpus // nodes),
        "memory": tres.get("mem", 0) // nodes,
    }
    fields: dict[str, Any] = {"nodes": nodes} | {name: n for name, n in each.items() if n}
    return gpus, fields | ({"memory": f"{each['memory']}MiB"} if each["memory"] else {})


def _count(text: str) -> int:
    """sacct writes 2048 nodes as 2K."""
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)(K?)", text)):
        raise ValueError(f'"{text[:40]}" is not a count. Export it with: {EXPORT}')
    return round(float(match[1]) * (1024 if match[2] else 1))


def _tres(text: str) -> dict[str, int]:
    amounts = {}
    for name, equals, value in (part.partition("=") for part in text.split(",")):
        if not equals:
            raise ValueError(f'"{text[:40]}" is not a list like cpu=8,gres/gpu=1,node=1.')
        if name == "mem":
            amounts[name] = parse_size(f"{value}M" if value.isdecimal() else value)
        elif name in ("cpu", "node", "gres/gpu") or name.startswith("gres/gpu:"):
            amounts[name] = _count(value)
    return amounts


def _gres(text: str) -> int:
    found = re.findall(
        r"(?:\A|[,:])gpu(?::[^:,=]*[^:,=\d][^:,=]*)?(?:[:=](\d{1,6}))?(?=,|\Z)", text
    )
    return sum(int(count or 1) for count in found)


def _time(text: str) -> int | None:
    return None if text.lower() in ("unlimited", "partition_limit", "invalid") else parse_time(text)


def _table(text: str, source: str) -> Table | None:
    top = text[:65536].split("\n")[:HEADER_WITHIN_ROWS]
    at = next((number for number, line in enumerate(top) if _is_header(line)), None)
    if at is None:
        return None
    lines, wanted = text.split("\n"), set(map(plain_name, _READ))
    if "|" in lines[at] and '"' not in lines[at]:
        separator = "|#" if "|#" in lines[at] else "|"
        header = [plain_name(name) for name in lines[at].split(separator)]
        records = _separated(lines, at, separator, header, source)
    elif re.fullmatch(r"-+( -+)+ ?", rule := "".join(lines[at + 1 : at + 2])):
        spans = [slice(*dashes.span()) for dashes in re.finditer("-+", rule)]
        header = [plain_name(lines[at][span]) for span in spans]
        body = enumerate(lines[at + 2 :], at + 3)
        records = ((n, [line[span] for span in spans]) for n, line in body if line.strip())
    else:
        return parse_table(text, source, _READ)  # It has been through a spreadsheet.
    places = {name: header.index(name) for name in header if name in wanted}
    numbers, cells = list[int](), {name: list[str]() for name in places}
    for number, record in records:
        numbers.append(number)
        for name, place in places.items():
            cells[name].append(record[place].strip())
    return Table(source, [Column(n, c, source, numbers, "|") for n, c in cells.items()], numbers)


def _is_header(line: str) -> bool:
    words = set(re.split(r"\W+", line.lower()))
    known = words & {name.lower() for name in (*_IDS, *_TELLTALES)}
    is_command = words & {"sacct", "format"}
    return not is_command and "num_gpus" not in words and (len(known) > 1 or "alloctres" in known)


def _separated(
    lines: list[str], at: int, separator: str, header: list[str], source: str
) -> Iterator[tuple[int, list[str]]]:
    """sacct quotes nothing, so a user's text may hold line ends, and the separator itself."""
    width, pending, start = len(header), list[str](), 0
    loose = next((header.index(name) for name in _FREE_TEXT if name in header), None)
    for number, line in enumerate(lines[at + 1 :], at + 2):
        cells = line.split(separator)
        if line == lines[at] or not line.strip() or (not pending and _NO_ROW.match(line)):
            continue
        if pending and len(cells) < width:
            cells = [*pending[:-1], f"{pending[-1]} {cells[0]}", *cells[1:]]
        elif pending:
            break
        else:
            start = number
        if loose == width - 1 and len(cells) < width:
            continue  # The rest of the last row's last cell.
        if (extra := len(cells) - width) > 0:
            if loose is None:
                pending = cells
                break
            cells[loose : loose + extra + 1] = [separator.join(cells[loose : loose + extra + 1])]
        pending = cells if extra < 0 else []
        if not pending:
            yield start, cells
    if pending:
        message = f"this row has {len(pending)} cells, not {width}. Export it with: {EXPORT}"
        raise Refused(Problem(message, place=f"{source}:{start}"))
