"""`squeue`."""

from datetime import datetime

from tidelane.batch.flags import flags
from tidelane.model.errors import Refused
from tidelane.model.units import SECOND
from tidelane.server.slurm import selection
from tidelane.server.slurm.columns import Field, Layout, sort_rows
from tidelane.server.slurm.invocation import CLUSTER_NAME, Invocation
from tidelane.server.slurm.job import STATE_CODES, SlurmJob
from tidelane.server.slurm.notation import NULL, hostlist, moment, short_duration, size, tres

MIN_JOB_AGE_S = 300
"""How long `--states` still shows a job that has ended."""

_OPTIONS = flags("""
    account,A= all,a array,r clusters,M= format,o= Format,O= jobs,j? local long,l me name,n=
    nodelist,w= noheader,h partition,p= qos,q= sort,S= states,t= user,u= users=
""")
_DEFAULT = "%.24i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.24i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_ACTIVE = {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"}


def _nodes_or_reason(job: SlurmJob) -> str:
    explained = job.state in ("PENDING", "FAILED", "TIMEOUT")
    return f"({job.reason})" if explained else hostlist(job.nodes)


def _time(letter: str, name: str, heading: str, of: str) -> Field[SlurmJob]:
    def value(job: SlurmJob) -> str:
        return moment(getattr(job, of), job.call.zone, "N/A")

    return Field(letter, name, heading, value)


def _span(letter: str, name: str, heading: str, of: str) -> Field[SlurmJob]:
    def order(job: SlurmJob) -> tuple[bool, int]:
        return getattr(job, of) is None, getattr(job, of) or 0

    return Field(letter, name, heading, lambda job: short_duration(getattr(job, of)), order)


def _age(job: SlurmJob) -> tuple[int, int]:
    return job.workload.submitted_ns, job.workload.number


FIELDS: tuple[Field[SlurmJob], ...] = (
    Field("i", "JobArrayID", "JOBID", lambda job: job.id, _age, is_id=True),
    Field("A", "JobID", "JOBID", lambda job: job.raw_id, _age, is_id=True),
    Field("F", "ArrayJobID", "ARRAY_JOB_ID", lambda job: job.workload.array or job.id, _age, True),
    Field("K", "ArrayTaskID", "ARRAY_TASK_ID", lambda job: job.task_id, _age),
    Field("j", "Name", "NAME", lambda job: job.name),
    Field("u", "UserName", "USER", lambda job: job.workload.owner),
    Field("P", "Partition", "PARTITION", lambda job: job.partition),
    Field("a", "Account", "ACCOUNT", lambda job: job.account),
    Field("q", "QOS", "QOS", lambda job: job.qos),
    Field("", "Cluster", "CLUSTER", lambda _: CLUSTER_NAME),
    Field("T", "State", "STATE", lambda job: job.state),
    Field("t", "StateCompact", "ST", lambda job: STATE_CODES[job.state]),
    Field("r", "Reason", "REASON", lambda job: job.reason),
    Field("R", "ReasonList", "NODELIST(REASON)", _nodes_or_reason),
    Field("N", "NodeList", "NODELIST", lambda job: hostlist(job.nodes)),
    Field("B", "BatchHost", "EXEC_HOST", lambda job: job.batch_host or "n/a"),
    Field("D", "NumNodes", "NODES", lambda job: job.node_count),
    Field("C", "NumCPUs", "CPUS", lambda job: job.cpus),
    Field("c", "MinCpus", "MIN_CPUS", lambda job: job.cpus_per_node),
    Field("", "NumTasks", "TASKS", lambda job: job.tasks),
    Field("m", "MinMemory", "MIN_MEMORY", lambda j: size(j.spec.memory), lambda j: j.spec.memory),
    Field("b", "tres-per-node", "TRES_PER_NODE", lambda job: job.gres or "N/A"),
    Field("", "tres-alloc", "TRES_ALLOC", lambda job: tres(job.tres)),
    Field("Q", "PriorityLong", "PRIORITY", lambda job: job.spec.priority),
    Field("E", "Dependency", "DEPENDENCY", lambda job: job.dependency),
    Field("", "RestartCnt", "RESTART_COUNT", lambda job: job.workload.attempt),
    Field("k", "Comment", "COMMENT", lambda job: job.comment or NULL),
    Field("Z", "WorkDir", "WORK_DIR", lambda job: job.workdir or NULL),
    Field("", "StdOut", "STDOUT", lambda job: job.stream("output") or NULL),
    Field("", "StdErr", "STDERR", lambda job: job.stream("error") or NULL),
    _span("M", "TimeUsed", "TIME", "elapsed_ns"),
    _span("l", "TimeLimit", "TIME_LIMIT", "limit_ns"),
    _span("L", "TimeLeft", "TIME_LEFT", "left_ns"),
    _time("V", "SubmitTime", "SUBMIT_TIME", "submitted_ns"),
    _time("S", "StartTime", "START_TIME", "started_ns"),
    _time("e", "EndTime", "END_TIME", "ends_ns"),
)


async def squeue(call: Invocation) -> None:
    options, operands = call.options(_OPTIONS)
    if operands[("jobs" in options) :]:
        raise Refused(f"Unrecognized option: {operands[-1][:40]}")
    asked = "format" in options or "long" in options
    long = options.get("Format") or (None if asked else call.env.get("SQUEUE_FORMAT2"))
    usual = _LONG if "long" in options else call.env.get("SQUEUE_FORMAT") or _DEFAULT
    layout = Layout(FIELDS, options.get("format", usual), long)
    wanted = selection.JobFilter(call, options)
    states = wanted.states or _ACTIVE

    if ids := selection.parse_ids([options.get("jobs", ""), *operands]):
        workloads = await selection.named(call, ids)
        if not workloads and len(ids) == 1:
            raise call.fail("slurm_load_jobs error: Invalid job id specified")
    elif states <= _ACTIVE:
        workloads = selection.active(call)
    else:
        workloads = await selection.since(call, call.now_ns - MIN_JOB_AGE_S * SECOND, wanted)
    jobs = [job for job in await wanted.among(workloads) if job.state in states]
    one_by_one = "array" in options or any(id_.task is not None for id_ in ids)
    jobs = jobs if one_by_one else selection.folded(jobs)
    jobs.sort(key=lambda job: (job.partition, STATE_CODES[job.state], -job.spec.priority))
    if order := options.get("sort") or call.env.get("SQUEUE_SORT"):
        sort_rows(jobs, FIELDS, order)

    if "noheader" not in options:
        if "long" in options:
            call.output.append(datetime.now(call.zone).ctime())
        call.output.append(layout.heading())
    await call.print_each(layout.lines, jobs)
