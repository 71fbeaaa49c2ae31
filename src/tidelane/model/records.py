"""What the cluster knows. Records are immutable: a change puts a new one in the old one's place.

They are stored as they are declared here, so a new field needs a default.
"""

import re
from bisect import bisect_left
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from tidelane.model.hardware import Hardware
from tidelane.model.reports import Contact
from tidelane.model.shape import Shape
from tidelane.model.specs.base import Spec
from tidelane.model.specs.workloads import JobSpec, ServiceSpec, WorkloadSpec
from tidelane.model.states import STAGE_RESOURCES, ClosedBy, Entitlement, Stage, WorkloadState
from tidelane.model.units import NEVER, WHOLE_GPU

ID_LENGTH = 12
CLOSED_TEXTS = {
    ClosedBy.DRAIN: "",
    ClosedBy.MAINTENANCE: "",
    ClosedBy.HEALTH_CHECK: "",
    ClosedBy.JOB_FAILURES: "",
    ClosedBy.NOT_BORROWED: "not borrowed from its pool",
    ClosedBy.RETURNING: "going back to its pool",
    ClosedBy.PROVIDER: "held back by its pool: ",
    ClosedBy.DISK_PRESSURE: "its disk was full at the last launch",
}


class Record(Struct, frozen=True, omit_defaults=True, tag=True, tag_field="record", gc=False):
    id: str


class Node(Record, frozen=True):
    """A machine that has joined. Its id is its name."""

    found: Hardware
    """What its agent reported."""
    hardware: Hardware
    """The same with declared facts laid over it: what is scheduled."""
    contact: Contact
    pool: str = ""
    expires_ns: int = NEVER
    """When its pool takes it back."""
    silent_since_ns: int | None = None
    closed: str = ""
    """Why it takes no new work, for people to read; empty while it does."""
    draining: bool = False
    """Whether the work on it is to leave as well."""
    closed_by: ClosedBy = ClosedBy.NOBODY
    reopens_ns: int = NEVER
    drained_ns: int = 0
    """When an admin drained it."""
    drain_by_ns: int = NEVER
    """The deadline of that drain. Without one it is the same as `drained_ns`."""
    rent_micro: int = 0
    """What giving it back would save, per GPU-hour."""
    failed_check: str = ""
    """Why it fails the site's health checks, even while something else keeps it closed."""

    @property
    def silent(self) -> bool:
        return self.silent_since_ns is not None

    def cordoned(self, by: ClosedBy, detail: str = "", until_ns: int = NEVER) -> "Node":
        return replace(self, closed_by=by, closed=CLOSED_TEXTS[by] + detail, reopens_ns=until_ns)

    def uncordoned(self) -> "Node":
        undrained = replace(self, draining=False, drained_ns=0, drain_by_ns=NEVER)
        return replace(undrained, closed_by=ClosedBy.NOBODY, closed="", reopens_ns=NEVER)


class Dependency(Struct, frozen=True, gc=False):
    workload: str
    """The id of a job, or of a whole array."""
    needs: Literal["success", "failure", "end"]


class Revision(Struct, frozen=True, omit_defaults=True, gc=False):
    """A spec that a service's replicas have been started from."""

    version: int
    spec: WorkloadSpec
    by_admin: bool
    created_ns: int
    worked: bool = False
    """Whether it was serving, with no rollout under way, when another took its place."""
    rolled_back: str = ""
    """Why it was rolled back, if it was."""


class Rollout(Struct, frozen=True, omit_defaults=True, gc=False):
    """An update that is under way or still being watched."""

    stable: int
    """The version to go back to."""
    progressed_ns: int
    """When its progress deadline began to run."""
    stable_error_rate: float = 0
    progress: int = 0
    """The highest count so far of new replicas that have started plus those that are ready."""
    step: int = 0
    """Its place among the canary steps. Past the last, all replicas are replaced."""
    paused_until_ns: int = NEVER
    """When this step ends, once its replicas are ready."""
    failures: int = 0
    """New replicas that have failed."""
    failure: str = ""
    """Why it has failed, where that does not roll it back."""


class Workload(Record, frozen=True):
    name: str
    owner: str
    spec: WorkloadSpec
    shape: Shape
    number: int
    """Its place in the order of submission."""
    submitted_ns: int
    version: int = 0
    """The revision that a service's replicas should have. People count them from 1."""
    attempt: int = 0
    """Counts a job's restarts."""
    serial: int = 0
    """Counts the replicas that a service has had, or the times that a gang has grown."""
    failures: int = 0
    failed_launches: int = 0
    not_before_ns: int = 0
    waits_for: tuple[Dependency, ...] = ()
    array: str = ""
    """The id that the jobs of one array share."""
    array_index: int | None = None
    start_on: str = ""
    """The node of its first start, where a simulation sets a scene."""
    ad_hoc: bool = False
    """Submitted and not applied, so pruning leaves it alone."""
    held: bool = False
    """Paused by its owner."""
    by_admin: bool = False
    finishing: bool = False
    """A member of this attempt has ended well, so an elastic gang must not grow again."""
    note: str = ""
    """What last happened to it, in plain words."""
    outcome: WorkloadState | None = None
    """How it ends, once its allocations are gone."""
    exit_code: int | None = None
    started_ns: int | None = None
    finished_ns: int | None = None
    throttled: bool = False
    """It waits for its turn under its array's limit on parallel jobs."""
    revisions: tuple[Revision, ...] = ()
    """A service's latest, the current one included. Empty until it is first updated."""
    rollout: Rollout | None = None
    rejected_version: int | None = None
    """The revision that was last applied, if it has been rolled back."""
    ready_version: int | None = None
    """The last revision to have had a replica ready while it was the current one."""
    recovered_ns: int = 0
    """When a replica was first ready after the last failure."""
    preempted: bool = False
    """Whether work has been preempted for a replica since the last failure."""
    has_overruled: bool = False
    """It has preempted work that a reclaim had placed, which it may do once against precedence."""
    timed_out: bool = False
    """It was ended by its time limit."""
    on_hold: bool = False
    """Its owner keeps it from starting. Unlike `held`, this does not pause it."""
    admin_hold: bool = False
    """The same by an admin, which its owner cannot undo."""
    begin_ns: int = 0
    """The start that it was told to wait for."""
    before_edits: dict[str, Any] = {}
    """The fields of its spec that have been edited, as they were written when it was submitted."""
    groups: tuple[str, ...] = ()
    """Those that its owner was in when it was submitted."""
    waived: tuple[str, ...] = ()
    """The fields that an admin or a policy chose, for which its owner needs no grant."""
    refusal: str = ""
    """Why this run of a schedule may not start."""
    revoked: bool = False
    """Its owner's tokens have been revoked. Of an array, only the template says so."""
    node_faults: int = 0
    """How many of its failures were put down to its node, and so used no retry."""

    @property
    def job(self) -> JobSpec:
        assert type(self.spec) is JobSpec
        return self.spec

    @property
    def service(self) -> ServiceSpec:
        assert type(self.spec) is ServiceSpec
        return self.spec

    @property
    def gang_milli(self) -> int:
        """The GPUs of its smallest gang. A share of a card's memory counts as the card."""
        return self.spec.nodes.min * self.shape.gpus * (self.shape.milli or WHOLE_GPU)

    @property
    def sweep_values(self) -> dict[str, str]:
        return {} if self.array_index is None else self.job.sweep_values(self.array_index)

    @property
    def wants_notice(self) -> bool:
        """Whether it is a script that will run again, and has a signal on which it saves."""
        slurm = None if self.is_service or self.outcome else self.job.slurm
        return bool(slurm and slurm.signal and slurm.signal.name != "TERM")

    @property
    def time_limit_ns(self) -> int | None:
        return self.spec.max_duration if type(self.spec) is JobSpec else None

    @property
    def is_service(self) -> bool:
        return type(self.spec) is ServiceSpec


class JobArray(Record, frozen=True):
    """What is true of an array as a whole, so that nothing has to walk over its jobs.

    Submitting, cancelling, pausing and editing change only the template. A sweep then brings the
    jobs into line with it, a slice in each step.
    """

    template: Workload
    """What its jobs are made from. They are numbered upwards from its number."""
    size: int
    made: int = 0
    """How many of its jobs, from the first, have been given a record."""
    swept: int = 0
    """How many of its jobs, from the first, have been brought into line with the template."""
    outcomes: dict[WorkloadState, int] = {}
    """How many of its jobs have finished in each way."""
    result: Workload | None = None
    """Of its finished jobs, the first that did not succeed, or else the first."""
    finished_ns: int | None = None
    carried: tuple[str, ...] = ("held",)
    """The fields that the sweep copies from the template. In others, its jobs may differ."""

    def job_at(self, place: int) -> Workload:
        """The record that a job starts with."""
        template = self.template
        index = template.job.array_indexes()[place]
        return replace(
            template,
            id=f"{self.id}.{index}",
            name=f"{template.name}.{index}",
            number=template.number + place,
            array=self.id,
            array_index=index,
            throttled=0 < template.job.array_parallel <= place,
            outcome=None,
        )

    def unmade(self, id_: str) -> Workload | None:
        """The job of that id, if the sweep has yet to make it."""
        if not (index := re.fullmatch(r".*\.([0-9]{1,18})", id_)):
            return None
        place = bisect_left(self.template.job.array_indexes(), int(index[1]), self.made)
        return job if place < self.size and (job := self.job_at(place)).id == id_ else None

    def is_unswept(self, job: Workload) -> bool:
        return job.number >= self.template.number + self.swept

    def counting(self, job: Workload) -> "JobArray":
        """With one more of its jobs finished."""
        assert job.outcome
        outcomes = self.outcomes | {job.outcome: self.outcomes.get(job.outcome, 0) + 1}
        result = min(
            job, self.result or job, key=lambda w: (w.outcome is WorkloadState.SUCCEEDED, w.number)
        )
        finished_ns = job.finished_ns if sum(outcomes.values()) == self.size else None
        return replace(self, outcomes=outcomes, result=result, finished_ns=finished_ns)


Submitted = Workload | JobArray
"""What a name or an id stands for."""


def id_for(spec: Spec, hex_digits: str) -> str:
    """Slurm scripts do arithmetic on their job's id, so theirs is decimal."""
    id_ = hex_digits[:ID_LENGTH]
    return str(10**14 + int(id_, 16)) if isinstance(spec, JobSpec) and spec.slurm else id_


def template_of(submitted: Submitted) -> Workload:
    """The record that has its name, owner and spec."""
    return submitted.template if isinstance(submitted, JobArray) else submitted


class Allocation(Record, frozen=True):
    """One member of a gang, on named devices of one node. A gang is a job, or one replica."""

    workload: str
    node: str
    rank: int
    """Its place in its job, or its replica's number."""
    devices: tuple[int, ...]
    shape: Shape
    stage: Stage
    since_ns: int
    """When it entered this stage."""
    started_ns: int
    size: int = 1
    """How many members its gang started with."""
    version: int = 0
    order: int = 0
    """Counts the goals that it has been given, so that a stale report can be told."""
    deadline_ns: int = NEVER
    """When this stage has taken too long."""
    ends_ns: int = NEVER
    """When its time limit runs out."""
    left_ns: int = NEVER
    """What remains of its time limit, while that clock stands still."""
    saved_ns: int = 0
    """Its last checkpoint, or else its start. An eviction loses the work since."""
    can_offload: bool = False
    state_mib: int = 0
    """GPU state that an offload would move, over all its devices; 0 until measured."""
    cause: str = ""
    """Why it is in this stage."""
    pinned_mib: int = 0
    """Host memory that it keeps for offloads, even while it runs."""
    preempted_by: str = ""
    """The workload that it is making room for in this stage."""
    obstacle: str = ""
    """Why a replica cannot sleep, as its node has found."""
    entitlement: Entitlement = Entitlement.NONE
    """The guarantee by which it took its place from others, if it needed one."""
    member: int = 0
    """Its place in a replica that spans nodes. Member 0 takes the requests."""
    kill_after_ns: int | None = None
    """Set when it must stop in less time than its spec asks for."""
    was_nominated: bool = False
    """It took its devices over from other work, so no health check holds up its launch."""
    displaced: bool = False
    """A replica whose node must be empty by a deadline. It serves until another is ready."""
    suspended_ns: int = 0
    """How long it has been paused or offloaded between `saved_ns` and `since_ns`."""

    def unsaved_ns(self, now_ns: int) -> int:
        """The time for which it has computed since its last checkpoint."""
        until_ns = now_ns if STAGE_RESOURCES[self.stage].now.compute else self.since_ns
        return max(until_ns - self.saved_ns - self.suspended_ns, 0)


class Declaration(Record, frozen=True):
    """An applied spec that is not a workload. Its id is `type/name`."""

    spec: Spec
    owner: str = ""


class AdmissionHold(Record, frozen=True, tag="Embargo"):
    """A bar on new work, such as a spent budget sets. An empty scope field matches all."""

    reason: str
    bars: Literal["renting", "starting"]
    queue: str = ""
    owner: str = ""


RESTORE_HOLD = AdmissionHold(
    "restore",
    "the database was restored, and work that started after the backup must stop first",
    "starting",
)


class Notification(Record, frozen=True):
    """A message that has yet to be delivered, to one e-mail address or else to a webhook."""

    event: str
    time_ns: int
    job: str
    """The id of a job, or of a whole array."""
    workload: str
    """The job on whose timeline a failure to deliver it is noted."""
    name: str
    owner: str
    queue: str
    slurm_name: str = ""
    reason: str = ""
    exit_code: int | None = None
    recipient: str = ""
    webhook: str = ""
    webhook_secret: str = ""


class Usage(Record, frozen=True):
    """A queue's past use, as an average that forgets. Its id is the queue's name."""

    at_ns: int
    gpu_milli: float = 0
    cpu_milli: float = 0
    memory_mib: float = 0
