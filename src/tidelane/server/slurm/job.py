"""A job in Slurm's terms."""

import os
from functools import cached_property

from tidelane.batch.streams import file_name
from tidelane.core.queries import Cause, status_of
from tidelane.model.changes import EventReason
from tidelane.model.records import Allocation, Workload
from tidelane.model.specs.batch import BatchSettings
from tidelane.model.states import Stage, WorkloadState
from tidelane.server.auth.roles import owns
from tidelane.server.launch.slurm_script import job_number
from tidelane.server.slurm.invocation import Invocation
from tidelane.server.slurm.notation import NULL, host_order, ranges, size

STATE_CODES = {
    "PENDING": "PD", "RUNNING": "R", "SUSPENDED": "S", "COMPLETING": "CG", "COMPLETED": "CD",
    "CANCELLED": "CA", "FAILED": "F", "TIMEOUT": "TO",
    # No job is ever in these, but tools filter by them.
    "CONFIGURING": "CF", "NODE_FAIL": "NF", "PREEMPTED": "PR", "BOOT_FAIL": "BF", "DEADLINE": "DL",
    "OUT_OF_MEMORY": "OOM", "REQUEUED": "RQ", "REQUEUE_HOLD": "RH", "REQUEUE_FED": "RF",
    "RESIZING": "RS", "REVOKED": "RV", "SIGNALING": "SI", "SPECIAL_EXIT": "SE", "STAGE_OUT": "SO",
    "STOPPED": "ST", "RESV_DEL_HOLD": "RD",
}  # fmt: skip
_STATES = {
    WorkloadState.PENDING: "PENDING",
    WorkloadState.STARTING: "RUNNING",
    WorkloadState.RUNNING: "RUNNING",
    WorkloadState.LOST: "RUNNING",
    WorkloadState.PAUSED: "SUSPENDED",
    WorkloadState.OFFLOADED: "SUSPENDED",
    WorkloadState.STOPPING: "COMPLETING",
    WorkloadState.SUCCEEDED: "COMPLETED",
    WorkloadState.FAILED: "FAILED",
    WorkloadState.CANCELLED: "CANCELLED",
}
_CAUSES = {
    Cause.ADMISSION_HOLD: "AssocGrpBillingMinutes",
    Cause.UNSCHEDULABLE: "PartitionConfig",
    Cause.QUOTA: "AssocGrpGRES",
    Cause.CANNOT_BORROW: "AssocGrpGRES",
    Cause.QUOTA_RESERVED: "Priority",
    Cause.NODES_RESERVED: "Priority",
    Cause.DATA: "BurstBufferStageIn",
    Cause.NO_ROOM: "Resources",
}
_PLAIN = BatchSettings()
_EVENTS_READ = 200


class SlurmJob:
    """One job, or those of an array that have yet to start. Its state is read when it is made."""

    def __init__(self, call: Invocation, workload: Workload) -> None:
        state = call.server.state
        if workload.finished_ns is None and workload.id not in state.workloads:
            placed: list[Allocation] = []  # Its array has yet to make it.
        else:
            workload = state.workloads.get(workload.id, workload)
            placed = [m for m in state.members(workload.id) if m.stage is not Stage.NOMINATED]
        self.call, self.workload, self.spec, self.placed = call, workload, workload.job, placed
        self.slurm = self.spec.slurm or _PLAIN
        self.name = self.slurm.job_name or self.spec.name
        self.account, self.qos, self.partition = call.queues.shown_for(self.spec)
        self.indexes: list[int] = []
        """Those of the jobs that it stands for, where it stands for several."""
        if workload.finished_ns is not None:
            self.state = self.outcome or "FAILED"
        elif placed:
            self.state = _STATES[status_of(state, workload)[0]]
        else:
            array = state.arrays.get(workload.array)
            self.state = "COMPLETING" if array and array.template.outcome else "PENDING"

    @property
    def id(self) -> str:
        workload = self.workload
        if not workload.array:
            return workload.id
        return f"{workload.array}_{f'[{self.task_id}]' if self.indexes else self.task_id}"

    @property
    def raw_id(self) -> str:
        return self.workload.array if self.indexes else job_number(self.workload)

    @property
    def task_id(self) -> str:
        if not self.indexes:
            return str(self.workload.array_index) if self.workload.array else "N/A"
        parallel = self.spec.array_parallel
        return ranges(self.indexes) + (f"%{parallel}" if parallel else "")

    @property
    def outcome(self) -> str | None:
        """How it ends, which is known while it is still stopping."""
        workload = self.workload
        return "TIMEOUT" if workload.timed_out else workload.outcome and _STATES[workload.outcome]

    @property
    def reason(self) -> str:
        if self.state == "PENDING":
            return self._why_pending()
        if self.state == "FAILED":
            return "NonZeroExitCode" if self.workload.exit_code else "JobLaunchFailure"
        return "TimeLimit" if self.state == "TIMEOUT" else "None"

    def _why_pending(self) -> str:
        job, state = self.workload, self.call.server.state
        if alike := state.pending.class_of.get(job.id):
            cause = alike.outcome.blocked
            if cause is Cause.NO_ROOM and alike.head.id != job.id:
                return "Priority"
            return _CAUSES.get(cause, "Resources") if cause else "None"
        if job.admin_hold or job.refusal:
            return "JobHeldAdmin"
        if job.on_hold or job.held:
            return "JobHeldUser"
        if job.waits_for:
            return "Dependency"
        if job.not_before_ns:
            return "BeginTime"
        if job.throttled:
            return "JobArrayTaskLimit"
        return "Resources" if state.members(job.id) else "None"

    @cached_property
    def nodes(self) -> list[str]:
        """Where it runs, or last ran."""
        nodes = {member.node for member in self.placed}
        if self.workload.finished_ns is not None and self.workload.started_ns:
            events = self.call.server.archive.timeline(self.workload.id, _EVENTS_READ)
            starts = (e for e in events[::-1] if e.event is EventReason.STARTED)
            nodes.update(next(starts, events[-1]).gpus if events else ())
        return sorted(nodes, key=host_order)

    @property
    def batch_host(self) -> str:
        return self.placed[0].node if self.placed else next(iter(self.nodes), "")

    @property
    def node_count(self) -> int:
        return len(self.placed) or self.spec.nodes.min

    @property
    def tasks(self) -> int:
        return max(self.slurm.tasks or 0, self.node_count)

    @property
    def cpus_per_node(self) -> int:
        """As in Slurm, a task that books none counts as one."""
        return -(-self.spec.cpu // 1000) or -(-self.tasks // self.node_count)

    @property
    def cpus(self) -> int:
        if self.spec.cpu and not self.slurm.cpus_per_task:
            return self.cpus_per_node * self.node_count
        return self.tasks * (self.slurm.cpus_per_task or 1)

    @property
    def gres(self) -> str:
        shape = self.workload.shape
        model = "".join(f":{model.lower()}" for model in shape.models[:1])
        gpus = [f"gres:gpu{model}:{shape.gpus}"] if shape.gpus else []
        return ",".join(gpus + [f"gres:{name}:{count}" for name, count in shape.resources])

    @property
    def tres(self) -> dict[str, object]:
        memory_mib = self.spec.memory * self.node_count
        return {
            "cpu": self.cpus,
            "mem": memory_mib and size(memory_mib),
            "node": self.node_count,
            "billing": self.cpus,
            "gres/gpu": self.workload.shape.gpus * self.node_count,
        }

    @property
    def limit_ns(self) -> int | None:
        return self.spec.max_duration

    @property
    def submitted_ns(self) -> int:
        return self.workload.submitted_ns

    @property
    def started_ns(self) -> int | None:
        """As in Slurm, a job that ends without having run starts when it ends."""
        if self.placed:
            return min(member.started_ns for member in self.placed)
        finished_ns = self.workload.finished_ns
        return finished_ns and (self.workload.started_ns or finished_ns)

    @property
    def elapsed_ns(self) -> int:
        until_ns = self.workload.finished_ns or self.call.now_ns
        return max(until_ns - (self.started_ns or until_ns), 0)

    @property
    def left_ns(self) -> int | None:
        if self.spec.max_duration is None or not self.placed:
            return self.spec.max_duration
        first = self.placed[0]
        left_ns = min(first.left_ns, first.ends_ns - self.call.now_ns, self.spec.max_duration)
        return max(left_ns, 0)

    @property
    def ends_ns(self) -> int | None:
        if self.placed and (left_ns := self.left_ns) is not None:
            return self.call.now_ns + left_ns
        return self.workload.finished_ns

    @property
    def exit_code(self) -> str:
        return f"{self.workload.exit_code or 0}:0" if self.state == "FAILED" else "0:0"

    @property
    def dependency(self) -> str:
        kinds = {"success": "afterok", "failure": "afternotok", "end": "afterany"}
        awaited = ((kinds[d.needs], d.workload.replace(".", "_")) for d in self.workload.waits_for)
        return ",".join(f"{kind}:{id_}(unfulfilled)" for kind, id_ in awaited) or NULL

    @property
    def comment(self) -> str:
        return self._private(self.spec.labels.get("comment"))

    @property
    def workdir(self) -> str:
        return self._private(self.spec.workdir)

    def stream(self, name: str) -> str:
        """The file of its `input`, `output` or `error`."""
        if not self.spec.slurm:
            return ""
        output = self.slurm.output or ("slurm-%A_%a.out" if self.workload.array else "slurm-%j.out")
        pattern = getattr(self.slurm, name) or (os.devnull if name == "input" else output)
        known = {"JOB_ID": self.raw_id, "JOB_NAME": self.name, "JOB_USER": self.workload.owner}
        if self.workload.array:
            known["ARRAY_JOB_ID"] = self.workload.array
            known |= {} if self.indexes else {"ARRAY_TASK_ID": self.task_id}
        path = file_name(pattern, {f"SLURM_{key}": value for key, value in known.items()})
        return self._private(os.path.join(self.spec.workdir or "", path))

    def _private(self, text: str | None) -> str:
        """Only its owner and admins see its spec."""
        return (text or "") if owns(self.call.caller, self.workload) else ""
