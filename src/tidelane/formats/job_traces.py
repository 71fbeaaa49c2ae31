"""Histories of jobs: when each came, how long it ran and how many GPUs it had."""

from pathlib import Path

from tidelane.formats.sacct import read_sacct
from tidelane.formats.tables import Column, parse_table
from tidelane.formats.text import MIB, place_of, read_text
from tidelane.formats.traced_job import TracedJob

MAX_FILE_BYTES = 256 * MIB
_YEAR_2001_S = 1e9
_MAX_TIME_S = 4e9
_MAX_S = 1e9
_MAX_GPUS = 100_000
_SUBMIT = ("submission_time", "submit_time", "submit", "timestamp", "time_s")
_DURATION = ("duration", "duration_s")
_GPUS = ("num_gpu", "num_gpus", "gpus", "gpu_num")


def read_job_trace(path: Path) -> list[TracedJob]:
    """In order of submission. A trace with dates starts at its first job."""
    text, place = read_text(path, MAX_FILE_BYTES), place_of(path)
    if (jobs := read_sacct(text, place)) is None:
        jobs = _read_table(text, place)
    jobs.sort(key=lambda job: job.submit_s)
    if jobs and (first_s := jobs[0].submit_s) > _YEAR_2001_S:
        return [job._replace(submit_s=job.submit_s - first_s) for job in jobs]
    return jobs


def _read_table(text: str, place: str) -> list[TracedJob]:
    table = parse_table(text, place, (*_SUBMIT, *_DURATION, *_GPUS))
    names, owners = table.find("job_id", "name"), table.find("user", "owner")
    blanks = [""] * len(table.lines)
    return [
        TracedJob(name, submit_s, duration_s, gpus, owner=owner)
        for name, submit_s, duration_s, gpus, owner in zip(
            names.cells if names else blanks,
            within(table.need(*_SUBMIT), _MAX_TIME_S, times=True),
            within(table.need(*_DURATION), _MAX_S),
            within(table.need(*_GPUS), _MAX_GPUS),
            owners.cells if owners else blanks,
            strict=True,
        )
    ]


def within(column: Column, maximum: float, *, times: bool = False) -> list[float]:
    """A column's numbers, each of which must be from 0 to `maximum`."""
    numbers = column.times_s() if times else column.numbers()
    for row, number in enumerate(numbers):
        if not 0 <= number <= maximum:
            raise column.refuse(row, f"{number:g} is out of range. Write 0 to {maximum:,.0f}.")
    return numbers
