"""Finding the jobs that a command is about, whether they have ended or not."""

import asyncio
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from tidelane.model.errors import Refused
from tidelane.model.records import JobArray, Submitted, Workload
from tidelane.model.specs.batch import array_indexes
from tidelane.server.listing import unfinished
from tidelane.server.names import by_id, submission_order
from tidelane.server.slurm.invocation import Invocation, Options, in_slices
from tidelane.server.slurm.job import STATE_CODES, SlurmJob
from tidelane.server.slurm.notation import parse_hosts

MAX_IDS = 10_000
MAX_FINISHED = 100_000

_PART = re.compile(r"(?:[^\s,\[]|\[[^\]]*\]?)+")
_ID = re.compile(r"([0-9a-f]{12}|\d{1,18})(?:_(\d{1,9}|\[[\d,:-]+(?:%\d+)?\]|\*))?(?:\.(\w+))?")
_STORED_NAME = re.compile(r"\w[\w.@+-]{0,99}")


class JobId(NamedTuple):
    """`123`, `123_4` or `123.batch`."""

    base: str
    task: int | None
    step: str | None

    def __str__(self) -> str:
        return self.base if self.task is None else f"{self.base}_{self.task}"


def parse_ids(texts: Sequence[str]) -> list[JobId]:
    """Each text is a list, in which `123_[4-6]` stands for three."""
    parts = (part for text in texts for part in _PART.finditer(text))
    ids = list(islice((id_ for part in parts for id_ in _parse_id(part[0])), MAX_IDS + 1))
    if len(ids) > MAX_IDS:
        raise Refused(f"that is above the limit of {MAX_IDS} job ids. Give them in parts.")
    return list(dict.fromkeys(ids))


def _parse_id(text: str) -> Iterator[JobId]:
    if not (match := _ID.fullmatch(text)):
        raise Refused(f"Invalid job id: {text[:40]}")
    listed = (match[2] or "*").strip("[]").partition("%")[0]
    try:
        tasks = [None] if listed == "*" else array_indexes(listed)
    except ValueError as error:
        raise Refused(f"Invalid job id: {text[:40]}: {error}") from None
    return (JobId(match[1], task, match[3]) for task in tasks)


def find(call: Invocation, id_: JobId) -> Submitted | None:
    """An array that is named as a whole stays one."""
    state, archive = call.server.state, call.server.archive
    found = by_id(state, archive, str(id_).replace("_", "."))
    if not found and str(id_).isdecimal() and (name := _array_job_numbered(call, id_.base)):
        found = by_id(state, archive, name)
    return None if isinstance(found, Workload) and found.is_service else found


def _array_job_numbered(call: Invocation, number: str) -> str | None:
    """The `SLURM_JOB_ID` of an array's job is the array's id plus its index."""
    arrays = [*call.server.state.arrays, call.server.archive.array_before(number)]
    below = [int(id_) for id_ in arrays if id_.isdecimal() and int(id_) < int(number)]
    return f"{max(below)}.{int(number) - max(below)}" if below else None


async def named(call: Invocation, ids: Sequence[JobId]) -> list[Workload]:
    found = await in_slices(lambda id_: find(call, id_), ids)
    jobs = {job.id: job for job in found if isinstance(job, Workload)}
    if arrays := {each.id for each in found if isinstance(each, JobArray)}:
        jobs |= {job.id: job for job in unfinished(call.server.state) if job.array in arrays}
        for array in arrays:
            ended = await asyncio.to_thread(call.server.archive.jobs_of, array)
            jobs |= {job.id: job for job in ended}
    return sorted(jobs.values(), key=submission_order)


def active(call: Invocation) -> list[Workload]:
    return [workload for workload in unfinished(call.server.state) if not workload.is_service]


async def since(call: Invocation, since_ns: int, wanted: "JobFilter") -> list[Workload]:
    """What has not ended, and what has since then."""
    jobs = {job.id: job for job in active(call)}
    # The archive knows a job by a name from which odd characters were removed.
    names = wanted.names if all(map(_STORED_NAME.fullmatch, wanted.names)) else set()
    ended = await asyncio.to_thread(
        call.server.archive.finished_since, since_ns, wanted.users, names, MAX_FINISHED + 1
    )
    if len(ended) > MAX_FINISHED:
        raise Refused(f"that is above the limit of {MAX_FINISHED} jobs. Give a later start time.")
    jobs |= {job.id: job for job in ended if not job.is_service}
    return sorted(jobs.values(), key=submission_order)


class JobFilter:
    """The options by which `squeue`, `sacct` and `scancel` choose jobs."""

    def __init__(self, call: Invocation, options: Options) -> None:
        self._call = call
        self.users = call.users(options.listed("user", "users", "uid"))
        self.users |= {call.caller.user} if "me" in options else set()
        self.names = set(options.listed("name", "jobname"))
        self.states = _states(options.listed("state", "states"))
        self._partitions = set(options.listed("partition", "partitions"))
        self._accounts = set(options.listed("account", "accounts"))
        self._qos = set(options.listed("qos"))
        self._nodes = set(parse_hosts(options.get("nodelist", "")))

    def __bool__(self) -> bool:
        lists = self._partitions, self._accounts, self._qos, self._nodes
        return any((self.users, self.names, self.states, *lists))

    async def among(self, workloads: Sequence[Workload]) -> list[SlurmJob]:
        """Each command has its own reading of `states`, so that is left to it."""
        owned = [w for w in workloads if w.owner in self.users] if self.users else workloads
        return [job for job in await in_slices(self._matching, owned) if job]

    def _matching(self, workload: Workload) -> SlurmJob | None:
        job = SlurmJob(self._call, workload)
        fails = (
            (self.names and job.name not in self.names)
            or (self._partitions and self._partitions.isdisjoint(job.partition.split(",")))
            or (self._accounts and job.account not in self._accounts)
            or (self._qos and job.qos not in self._qos)
            or (self._nodes and self._nodes.isdisjoint(job.nodes))
        )
        return None if fails else job


def _states(names: list[str]) -> set[str]:
    known = {name: state for state, code in STATE_CODES.items() for name in (state, code)}
    if "ALL" in map(str.upper, names):
        return set(STATE_CODES)
    if unknown := [name for name in names if name.upper() not in known]:
        raise Refused(f"Invalid job state specified: {unknown[0][:40]}")
    return {known[name.upper()] for name in names}


def folded(jobs: Iterable[SlurmJob]) -> list[SlurmJob]:
    """The jobs of an array that wait for their first start become one row."""
    rows, first = [], dict[tuple[object, ...], SlurmJob]()
    for job in jobs:
        each = job.workload
        if each.array_index is None or job.state != "PENDING" or each.attempt:
            rows.append(job)
            continue
        alike = each.array, each.on_hold, each.admin_hold, job.spec.as_json
        if (row := first.setdefault(alike, job)) is job:
            rows.append(job)
        row.indexes.append(each.array_index)
    return rows
