"""`sacct`. Of a job's steps it knows only the script, `ID.batch`."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tidelane.batch.flags import flags
from tidelane.model.errors import Refused
from tidelane.model.units import MINUTE, SECOND
from tidelane.server.slurm import selection
from tidelane.server.slurm.columns import MAX_COLUMNS
from tidelane.server.slurm.invocation import CLUSTER_NAME, Invocation, Options
from tidelane.server.slurm.job import SlurmJob
from tidelane.server.slurm.notation import duration, hostlist, moment, parse_moment, size, tres

_OPTIONS = flags("""
    accounts,A= allclusters,L allocations,X allusers,a brief,b clusters,M= delimiter= endtime,E=
    fields= format,o= helpformat,e jobs,j= local name= nodelist,N= noheader,n parsable,p
    parsable2,P partition,r= qos,q= starttime,S= state,s= uid,u= user=
""")
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_NOT_ELIGIBLE = ("JobHeldUser", "JobHeldAdmin", "Dependency", "BeginTime")

Value = Callable[[SlurmJob], object]


class Column(NamedTuple):
    name: str
    width: int
    """Negative to align it on the left."""
    of_job: Value
    of_script: Value


def _column(name: str, width: int, of_job: Value, of_script: Value | None = None) -> Column:
    return Column(name, width, of_job, of_script or of_job)


def _blank(_: SlurmJob) -> str:
    return ""


def _state(job: SlurmJob) -> str:
    """Accounting has no COMPLETING."""
    return job.outcome or ("RUNNING" if job.state == "COMPLETING" else job.state)


def _job_state(job: SlurmJob) -> str:
    by = re.fullmatch(r"(?:cancelled|deleted) by (\S+)", job.workload.note)
    if by and job.outcome == "CANCELLED":
        return f"CANCELLED by {job.call.uid_of(by[1])}"
    return _state(job)


def _script_state(job: SlurmJob) -> str:
    return "CANCELLED" if job.outcome == "TIMEOUT" else _state(job)


def _script_exit_code(job: SlurmJob) -> str:
    code = job.workload.exit_code or 0
    return f"0:{code - 128}" if job.state != "FAILED" and code > 128 else f"{code}:0"


def _minutes(job: SlurmJob) -> object:
    return "UNLIMITED" if job.limit_ns is None else -(-job.limit_ns // MINUTE)


def _tres(job: SlurmJob) -> str:
    return tres(dict(sorted(job.tres.items())))


def _started(job: SlurmJob) -> str:
    return moment(job.started_ns, job.call.zone)


def _has_run(job: SlurmJob) -> bool:
    return bool(job.placed or (job.workload.finished_ns and job.workload.started_ns))


COLUMNS = (
    _column("JobID", -24, lambda job: job.id, lambda job: f"{job.id}.batch"),
    _column("JobIDRaw", -24, lambda job: job.raw_id, lambda job: f"{job.raw_id}.batch"),
    _column("JobName", 10, lambda job: job.name, lambda _: "batch"),
    _column("Account", 10, lambda job: job.account),
    _column("AllocCPUS", 10, lambda job: job.cpus, lambda job: job.cpus_per_node),
    _column("AllocNodes", 10, lambda job: job.node_count if _has_run(job) else 0, lambda _: 1),
    _column("AllocTRES", 10, lambda job: _tres(job) if _has_run(job) else "", _blank),
    _column("Cluster", 10, lambda _: CLUSTER_NAME),
    _column("Comment", 14, lambda job: job.comment, _blank),
    _column("CPUTime", 10, lambda job: duration(job.elapsed_ns // SECOND * job.cpus * SECOND)),
    _column("Elapsed", 10, lambda job: duration(job.elapsed_ns)),
    _column("ElapsedRaw", 10, lambda job: job.elapsed_ns // SECOND),
    _column("End", 19, lambda job: moment(job.workload.finished_ns, job.call.zone)),
    _column("ExitCode", 8, lambda job: job.exit_code, _script_exit_code),
    # These two are as Slurm has them when it gathers no usage.
    _column("MaxRSS", 10, _blank),
    _column("TotalCPU", 10, lambda _: duration(0)),
    _column("NCPUS", 10, lambda job: job.cpus, lambda job: job.cpus_per_node),
    _column("NNodes", 8, lambda job: job.node_count, lambda _: 1),
    _column("NodeList", 15, lambda j: hostlist(j.nodes) or "None assigned", lambda j: j.batch_host),
    _column("NTasks", 8, _blank, lambda _: 1),
    _column("Partition", 10, lambda job: job.partition, _blank),
    _column("Priority", 10, lambda job: job.spec.priority, _blank),
    _column("QOS", 10, lambda job: job.qos, _blank),
    _column("Reason", 22, lambda j: j.reason if j.reason in _NOT_ELIGIBLE else "None", _blank),
    _column("ReqCPUS", 8, lambda job: job.cpus, lambda job: job.cpus_per_node),
    _column("ReqMem", 10, lambda job: size(job.spec.memory * job.node_count), _blank),
    _column("ReqTRES", 10, _tres, _blank),
    _column("Start", 19, _started),
    _column("State", 10, _job_state, _script_state),
    _column("Submit", 19, lambda job: moment(job.submitted_ns, job.call.zone), _started),
    _column("Timelimit", 10, lambda job: duration(job.limit_ns), _blank),
    _column("TimelimitRaw", 10, _minutes, _blank),
    _column("User", 9, lambda job: job.workload.owner, _blank),
    _column("WorkDir", 20, lambda job: job.workdir, _blank),
)


class Table:
    """The layout of `sacct` and `sacctmgr`: padded with a ruled heading, or delimited."""

    def __init__(self, columns: list[tuple[str, int]], options: Options) -> None:
        self._columns, self._options = columns, options
        self._delimited = "parsable" in options or "parsable2" in options

    def heading(self) -> list[str]:
        if "noheader" in self._options:
            return []
        if self._delimited:
            return [self.line([name for name, _ in self._columns])]
        names = self.line([name[: abs(width)] for name, width in self._columns])
        return [names, self.line(["-" * abs(width) for _, width in self._columns])]

    def line(self, values: list[object]) -> str:
        if self._delimited:
            delimiter = self._options.get("delimiter", "|")
            return delimiter.join(map(str, values)) + delimiter * ("parsable2" not in self._options)
        cells = zip(self._columns, map(str, values), strict=True)
        return "".join(f"{_fitted(text, *column)} " for column, text in cells)


def _fitted(text: str, name: str, width: int) -> str:
    if len(text) > abs(width) > 0 and not name.startswith("JobID"):
        text = f"{text[: abs(width) - 1]}+"
    return text.ljust(-width) if width < 0 else text.rjust(width)


def _chosen(text: str) -> list[Column]:
    """A name may be cut short, and may end in a width: `state%-20`."""
    chosen = []
    for part in filter(None, re.split(r"[,\s]", text)):
        match = re.fullmatch(r"(\w+)(?:%(-?\d{1,3}))?", part)
        found = [c for c in COLUMNS if match and c.name.lower().startswith(match[1].lower())]
        if not (match and found):
            raise Refused(f'Invalid field requested: "{part[:40]}". See sacct --helpformat.')
        chosen.append(found[0]._replace(width=int(match[2] or found[0].width)))
        if len(chosen) > MAX_COLUMNS:
            raise Refused(f"the format is above the limit of {MAX_COLUMNS} fields. Ask for fewer.")
    return chosen


async def sacct(call: Invocation) -> None:
    options, operands = call.options(_OPTIONS)
    if operands:
        raise Refused(f"Unknown arguments: {operands[0][:40]}")
    if "helpformat" in options:
        call.output += sorted(column.name for column in COLUMNS)
        return
    usual = _BRIEF if "brief" in options else call.env.get("SACCT_FORMAT") or _DEFAULT
    columns = _chosen(",".join(options.listed("format", "fields")) or usual)
    table = Table([(column.name, column.width) for column in columns], options)
    ids = selection.parse_ids([",".join(options.listed("jobs"))])
    jobs = await _jobs(call, options, ids)
    steps: dict[str, set[str | None]] = {}
    for id_ in ids:
        steps.setdefault(str(id_), set()).add(id_.step)

    def lines(job: SlurmJob) -> list[str]:
        names = (job.id, job.raw_id, job.workload.array) if steps else ()
        asked = {step for name in names for step in steps.get(name, ())} or {None}
        script = job.spec.slurm and _has_run(job) and "allocations" not in options
        rows = [[column.of_job(job) for column in columns]] if None in asked else []
        if script and asked & {None, "batch"}:
            rows.append([column.of_script(job) for column in columns])
        return list(map(table.line, rows))

    call.output += table.heading()
    await call.print_each(lines, jobs)


async def _jobs(call: Invocation, options: Options, ids: list[selection.JobId]) -> list[SlurmJob]:
    wanted = selection.JobFilter(call, options)
    if not (wanted.users or ids or call.caller.admin or "allusers" in options):
        wanted.users = {call.caller.user}
    usual = "1970-01-02" if ids else "now" if wanted.states else "today"
    start_ns, end_ns = (
        parse_moment(name, options.get(name, default), call.now_ns, call.zone)
        for name, default in (("starttime", usual), ("endtime", "now"))
    )

    def is_in_window(job: SlurmJob) -> bool:
        finished_ns = job.workload.finished_ns or end_ns
        if not wanted.states:
            eligible = ids or job.reason not in _NOT_ELIGIBLE
            return bool(eligible) and job.submitted_ns <= end_ns and finished_ns >= start_ns
        spans = {
            "PENDING": (job.submitted_ns, job.started_ns or end_ns),
            **({"RUNNING": (job.started_ns or 0, finished_ns)} if _has_run(job) else {}),
        }
        if not ids or "starttime" in options:
            spans.setdefault(_state(job), (finished_ns, finished_ns))
        else:
            spans = {_state(job): (start_ns, end_ns)}
        during = (spans[state] for state in wanted.states & spans.keys())
        return any(begin <= end_ns and end >= start_ns for begin, end in during)

    found = await (selection.named(call, ids) if ids else selection.since(call, start_ns, wanted))
    jobs = list(filter(is_in_window, await wanted.among(found)))
    return jobs if any(id_.task is not None for id_ in ids) else selection.folded(jobs)
