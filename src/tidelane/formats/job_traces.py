"""Histories of jobs: when each came, how long it ran and how many GPUs it had."""

import logging
import re
from math import ceil
from pathlib import Path
from typing import Any, Literal

from tidelane.formats.json_tables import is_json
from tidelane.formats.kubectl_pods import read_kubectl_pods
from tidelane.formats.sacct import EXPORT, read_sacct
from tidelane.formats.swf import read_swf
from tidelane.formats.tables import Column, Table, parse_table
from tidelane.formats.text import MIB, place_of, read_text
from tidelane.formats.traced_job import TracedJob
from tidelane.model.errors import Problem, Refused

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 * MIB
_YEAR_2001_S = 1e9
_MAX_TIME_S = 4e9
_MAX_S = 1e9
_MAX_GPUS = 100_000
_SUBMIT = ("submission_time", "submit_time", "submit", "timestamp", "time_s")
_DURATION = ("duration", "duration_s")
_GPUS = ("num_gpu", "num_gpus", "gpus", "gpu_num")
_TOTAL_GPUS = ("total_gpus", "gpus_total")
_GPUS_OF_EACH = (
    "gpu_request",
    "gpus_per_worker",
    "gpu_per_worker",
    "gpus_per_node",
    "gpu_per_node",
)
_ANY_GPUS = (*_TOTAL_GPUS, *_GPUS, *_GPUS_OF_EACH)
_MEMBER = "(?:node|host|machine|worker|replica|pod|task|instance|inst)"
_MEMBERS = re.compile(
    rf"{_MEMBER}s|(?:n|num|number_of|req|alloc|total)_?{_MEMBER}s?|{_MEMBER}s?_(?:num|count|cnt)"
)
_OF_SACCT = ("reqcpus", "reqmem", "reqnodes", "ncpus", "cputime", "cputimeraw", "timelimit", "qos")

GpusAre = Literal["total", "per_worker"]


def read_job_trace(path: Path, gpus_are: GpusAre | None = None) -> list[TracedJob]:
    """In order of submission. A trace with dates starts at its first job."""
    text, place = read_text(path, MAX_FILE_BYTES), place_of(path)
    jobs = read_kubectl_pods(text, place) if is_json(text) else read_sacct(text, place)
    if jobs is None and (jobs := read_swf(text, place)) is None:
        jobs = _read_table(text, place, gpus_are)
    jobs.sort(key=lambda job: job.submit_s)
    if jobs and (first_s := jobs[0].submit_s) > _YEAR_2001_S:
        return [job._replace(submit_s=job.submit_s - first_s) for job in jobs]
    return jobs


def _read_table(text: str, place: str, gpus_are: GpusAre | None) -> list[TracedJob]:
    table = parse_table(text, place, (*_SUBMIT, *_DURATION, *_ANY_GPUS))
    if table.find(*_OF_SACCT) and not (table.find(*_DURATION) and table.find(*_ANY_GPUS)):
        message = f"it seems to be from sacct, but lacks columns. Export it with: {EXPORT}"
        raise Refused(Problem(message, place=place))
    names, owners = table.find("job_id", "name", "job_name"), table.find("user", "owner")
    blanks = [""] * len(table.lines)
    return [
        TracedJob(name, submit_s, duration_s, gpus, fields, owner)
        for name, submit_s, duration_s, (gpus, fields), owner in zip(
            names.cells if names else blanks,
            within(table.need(*_SUBMIT), _MAX_TIME_S, times=True),
            within(table.need(*_DURATION), _MAX_S),
            _sizes(table, gpus_are),
            owners.cells if owners else blanks,
            strict=True,
        )
    ]


def _sizes(table: Table, gpus_are: GpusAre | None) -> list[tuple[float, dict[str, Any]]]:
    """Each job's GPUs in all, and its nodes if the trace counts them. Workers may share a node."""
    column = table.find(*_ANY_GPUS) or table.need(*_GPUS)
    gpus, no_fields = within(column, _MAX_GPUS), dict[str, Any]()
    counts = [c for c in table.columns if _MEMBERS.fullmatch(c.name) and c.holds_numbers]
    if not counts:
        return [(each, no_fields) for each in gpus]
    per_node = "node" in column.name
    members = next((c for c in counts if _counts_nodes(c) == per_node), counts[0])
    sizes = []
    for row, count in enumerate(members.optional_numbers()):
        if count and not (0 < count <= _MAX_GPUS and count.is_integer()):
            raise members.refuse(row, f"{count:g} is not a count. Write 1 to {_MAX_GPUS:,}.")
        sizes.append((gpus[row], int(count or 1)))
    if (gpus_are or _reading(column, members, sizes)) == "per_worker":
        sizes = [(each * count, count) for each, count in sizes]
    if not _counts_nodes(members):
        return [(total, no_fields) for total, _ in sizes]
    return [(total, _on_nodes(total, count)) for total, count in sizes]


def _counts_nodes(column: Column) -> bool:
    return bool(re.search("node|host|machine", column.name))


def _on_nodes(gpus: float, nodes: int) -> dict[str, Any]:
    return {"nodes": nodes, "gpu": ceil(gpus / nodes) or None} if nodes > 1 else {}


def _reading(gpus: Column, members: Column, sizes: list[tuple[float, int]]) -> GpusAre:
    if gpus.name in _GPUS_OF_EACH:
        return "per_worker"
    if gpus.name in _TOTAL_GPUS or all(count == 1 for _, count in sizes):
        return "total"
    too_few = any(0 < each < count for each, count in sizes)
    log.warning(
        '%s: %s is read as %s %s. Say which it is with "job_gpus: total" or '
        '"job_gpus: per_worker" in the simulation.',
        gpus.source,
        gpus.name,
        "the GPUs of each of a job's" if too_few else "the total over a job's",
        members.name,
    )
    return "per_worker" if too_few else "total"


def within(column: Column, maximum: float, *, times: bool = False) -> list[float]:
    """A column's numbers, each of which must be from 0 to `maximum`."""
    numbers = column.times_s() if times else column.numbers()
    for row, number in enumerate(numbers):
        if not 0 <= number <= maximum:
            raise column.refuse(row, f"{number:g} is out of range. Write 0 to {maximum:,.0f}.")
    return numbers
