"""`scontrol`. Inside a job, `tidelane.batch.scontrol` answers first where it needs no server."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from tidelane.batch.entering import requeue_command
from tidelane.batch.flags import flags
from tidelane.formats.slurm_times import parse_start
from tidelane.formats.slurm_units import parse_limit
from tidelane.model.errors import Refused
from tidelane.model.records import Allocation, Submitted, template_of
from tidelane.model.states import Stage
from tidelane.model.units import SECOND, format_duration
from tidelane.policy.slurm_names import request_of
from tidelane.server.acting import audit_item, edit_job, set_hold
from tidelane.server.auth.roles import check_owns
from tidelane.server.links.node_client import run_inside
from tidelane.server.routes import workloads
from tidelane.server.slurm import selection, show
from tidelane.server.slurm.invocation import Exit, Invocation, Options, in_slices
from tidelane.server.slurm.node import nodes_of
from tidelane.server.slurm.notation import host_order, hostlist, parse_hosts
from tidelane.server.slurm.squeue import MIN_JOB_AGE_S

_OPTIONS = flags("all,a clusters,M= local oneliner,o quiet,Q")
_ON_JOBS: dict[str, Callable[..., Awaitable[object]]] = {
    "hold": partial(set_hold, on_hold=True),
    "release": partial(set_hold, on_hold=False),
    "suspend": workloads.pause,
    "resume": workloads.resume,
}
_REPORT_WITHIN_S = 5
_SHOWN = "job, node, partition, config, hostnames, hostlist, hostlistsorted"
_UPDATED = "TimeLimit, StartTime, Priority, Nice, Partition, Account, QOS"


async def scontrol(call: Invocation) -> None:
    options, words = call.options(_OPTIONS)
    verb, rest = "".join(words[:1]).lower(), words[1:]
    if verb == "show":
        await _show(call, options, rest)
    elif verb == "ping":
        call.output.append(f"Slurmctld(primary) at {urlsplit(call.server.url).hostname} is UP")
    elif verb == "update":
        await _update(call, rest)
    elif verb == "requeue":
        for job in await _jobs(call, rest):
            await _requeue(call, job)
    elif verb in _ON_JOBS:
        for job in await _jobs(call, rest):
            await _ON_JOBS[verb](call.server, call.caller, job.id)
    else:
        verbs = ", ".join(("show", "update", "requeue", *_ON_JOBS, "ping"))
        raise Refused(f'"{verb[:40]}" is not supported. Choose from: {verbs}.')
    if call.errors:
        raise Exit(1)


async def _show(call: Invocation, options: Options, words: list[str]) -> None:
    kind, _, attached = "".join(words[:1]).partition("=")
    kind, name = kind.lower().removesuffix("s"), attached or ",".join(words[1:])
    records: Iterable[list[str]]
    if kind in ("job", "jobid"):
        records = await _shown_jobs(call, name)
    elif kind in ("node", "nodename"):
        names = parse_hosts(name) or None
        if missing := [node for node in names or () if node not in call.server.state.nodes]:
            call.output.append(f"Node {missing[0]} not found")
            raise Exit(1)
        partitions = call.queues.partitions()
        records = (show.node_lines(n, partitions) for n in nodes_of(call.server.state, names))
    elif kind in ("part", "partition", "partitionname"):
        partitions, nodes = call.queues.partitions(), nodes_of(call.server.state)
        if name and name not in partitions:
            call.output.append(f"Partition {name} not found")
            raise Exit(1)
        asked = [name] if name else partitions
        records = (show.partition_lines(each, each == partitions[0], nodes) for each in asked)
    else:
        call.output += _shown_lines(call, kind, name)
        return
    await call.print_each(_on_one_line if "oneliner" in options else _indented, records)


def _on_one_line(record: list[str]) -> list[str]:
    return [" ".join(record)]


def _indented(record: list[str]) -> list[str]:
    return [record[0], *(f"   {line}" for line in record[1:]), ""]


def _shown_lines(call: Invocation, kind: str, name: str) -> list[str]:
    if kind == "config":
        return show.config_lines(call)
    if kind == "hostname":
        if not (hosts := parse_hosts(name or call.env.get("SLURM_JOB_NODELIST", ""))):
            raise Refused("host list is empty")
        return hosts
    if kind == "hostlist":
        return [hostlist(parse_hosts(name))]
    if kind == "hostlistsorted":
        return [hostlist(sorted(parse_hosts(name), key=host_order))]
    raise Refused(f'"show {kind[:40]}" is not supported. Choose from: {_SHOWN}.')


async def _shown_jobs(call: Invocation, name: str) -> Iterable[list[str]]:
    everyone = selection.JobFilter(call, Options([]))
    if ids := selection.parse_ids([name]):
        if not (found := await selection.named(call, ids)):
            raise call.fail("slurm_load_jobs error: Invalid job id specified")
    elif not (found := await selection.since(call, call.now_ns - MIN_JOB_AGE_S * SECOND, everyone)):
        call.output.append("No jobs in the system")
    jobs = await everyone.among(found)
    one_by_one = any(id_.task is not None for id_ in ids)
    return map(show.job_lines, jobs if one_by_one else selection.folded(jobs))


async def _jobs(call: Invocation, words: list[str]) -> list[Submitted]:
    """Those that have not ended. The others are reported."""
    call.check_may_change()
    ids = selection.parse_ids([word.lower().removeprefix("jobid=") for word in words])
    if not ids:
        raise Refused("it needs the id of a job. Add one.")
    jobs = []
    for id_, found in zip(ids, await in_slices(partial(selection.find, call), ids), strict=True):
        if found and found.finished_ns is None:
            jobs.append(found)
        else:
            cause = "Job has already finished" if found else "Invalid job id specified"
            call.errors.append(f"{cause} for job {id_}")
    return jobs


async def _requeue(call: Invocation, found: Submitted) -> None:
    check_owns(call.caller, job := template_of(found))
    if not (job.job.slurm and job.job.slurm.requeue):
        raise Refused(f"{job.name} is not from sbatch, or has --no-requeue. Submit it again.")
    state = call.server.state
    firsts = [state.members(each.id)[0] for each in state.placed_jobs(found.id)]
    if not (running := [first for first in firsts if first.stage is Stage.RUNNING]):
        call.errors.append(f"Job is not running for job {found.id.replace('.', '_')}")
    for first in running:
        call.server.audit.note(call.caller, "requeue", [audit_item(job)])
        if await run_inside(state, first, requeue_command()) and not await _was_requeued(
            call, first
        ):
            call.errors.append(f"scontrol: error: {first.workload} did not take the order.")


async def _was_requeued(call: Invocation, first: Allocation) -> bool:
    """A job that obeys at once ends the command that brought the order before it can answer."""
    for _ in range(_REPORT_WITHIN_S * 10):
        if first.id not in call.server.state.allocations:
            job = call.server.state.workloads.get(first.workload)
            return job is not None and job.outcome is None
        await asyncio.sleep(0.1)
    return False


async def _update(call: Invocation, words: list[str]) -> None:
    if words[:1] and words[0].lower() in ("job", "jobid") and words[1:]:
        words = [f"jobid={words[1]}", *words[2:]]
    given = {key.lower(): value for key, _, value in (word.partition("=") for word in words)}
    if not (id_ := given.pop("jobid", None) or given.pop("job", None)):
        raise Refused('only a job can be updated. Add JobId=ID. For a node, use "tidelane drain".')
    for found in await _jobs(call, [id_]):
        view = await edit_job(call.server, call.caller, found.id, _edits(call, found, given))
        call.output += (f"scontrol: warning: {warning}" for warning in view.warnings)


def _edits(call: Invocation, found: Submitted, given: dict[str, str]) -> dict[str, Any]:
    job, fields = template_of(found).job, dict[str, Any]()
    asked = request_of(job)
    for key, value in given.items():
        try:
            if key in ("timelimit", "timelimit+", "timelimit-"):
                fields["max_duration"] = _limit(job.max_duration, key[9:] + value)
            elif key in ("starttime", "eligibletime"):
                fields["begin"] = parse_start(value, datetime.now(call.zone))
            elif key in ("priority", "nice"):
                fields["priority"] = _whole_number(value) * (-1 if key == "nice" else 1)
            elif key in asked._fields:
                asked = asked._replace(**{key: value})
                fields["queue"] = call.queues.checked_queue_for(asked, ignored := list[str]())
                if ignored or not fields["queue"]:
                    raise ValueError(f"no queue takes {value[:40]!r}. See sinfo.")
            else:
                raise ValueError(f"it cannot be updated. Choose from: {_UPDATED}.")
        except ValueError as error:
            raise Refused(f"{key[:40]}: {error}") from None
    return fields


def _limit(present_ns: int | None, text: str) -> str | None:
    if text[:1] not in ("+", "-") or text == "-1":
        limit_ns = parse_limit(text)
    elif present_ns is None:
        raise ValueError("the job has no limit to change. Give a whole one.")
    elif (limit_ns := present_ns + int(f"{text[0]}1") * (parse_limit(text[1:]) or 0)) <= 0:
        raise ValueError("that leaves no time. Use scancel.")
    return format_duration(limit_ns) if limit_ns else None


def _whole_number(text: str) -> int:
    if not text.removeprefix("-").isdecimal():
        raise ValueError(f"{text[:40]!r} is not a whole number.")
    return int(text)
