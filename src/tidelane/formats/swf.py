"""The Standard Workload Format of the Parallel Workloads Archive, into a job trace."""

import logging
import re

from tidelane.formats.traced_job import TracedJob
from tidelane.model.errors import Problem, Refused
from tidelane.model.units import counted

log = logging.getLogger(__name__)

_ROW = re.compile(r"-?\d{1,10}(?:\.\d*)?(?:\s+-?\d{1,12}(?:\.\d*)?){17}")
_NUMBER, _SUBMIT, _RUN_TIME, _ALLOCATED, _REQUESTED, _USER = 0, 1, 3, 4, 7, 11


def read_swf(text: str, source: str) -> list[TracedJob] | None:
    """The jobs that ran. None if the text is in another format. A field is -1 where unknown."""
    first = re.search(r"(?m)^[ \t]*([^;\s].*)", text[:65536])
    if not first or not _ROW.fullmatch(first[1].strip()):
        return None
    jobs, left_out = [], 0
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith(";"):
            continue
        if not _ROW.fullmatch(line):
            message = "a row of the Standard Workload Format has 18 numbers. Mend or remove it."
            raise Refused(Problem(message, place=f"{source}:{number}"))
        fields = line.split()
        submit_s, duration_s = float(fields[_SUBMIT]), float(fields[_RUN_TIME])
        processors = max(float(fields[_ALLOCATED]), 0) or float(fields[_REQUESTED])
        if submit_s >= 0 and duration_s > 0 and processors > 0:
            owner = "" if fields[_USER] == "-1" else f"user-{fields[_USER]}"
            jobs.append(TracedJob(fields[_NUMBER], submit_s, duration_s, processors, owner=owner))
        else:
            left_out += 1
    log.warning(
        "%s: the Standard Workload Format has no GPUs, so each processor is read as one.%s",
        source,
        f" Left out: {counted(left_out, 'job')} with no time or size." if left_out else "",
    )
    return jobs
