"""A job's progress: the work that it does, saves and loses."""

from collections import defaultdict
from collections.abc import Callable
from math import ceil

from tidelane.model.records import Workload
from tidelane.model.specs.simulation import JobSimulation
from tidelane.model.units import NEVER, WHOLE_GPU
from tidelane.sim.agents import Agents, Task
from tidelane.sim.clock import Clock
from tidelane.sim.idling import IdleReports
from tidelane.sim.tally import Tally

Size = tuple[bool, float]
"""Whether a job spans nodes, and its GPUs in all."""


class Jobs:
    """What all the jobs of a run have in common."""

    def __init__(self, clock: Clock, agents: Agents, idle_reports: IdleReports) -> None:
        self.clock, self.agents, self.idle_reports = clock, agents, idle_reports
        self.checkpoints = Clock()
        """Kept apart, since without pools their reports can wait for the next step."""
        self.kept: dict[Size, Tally] = defaultdict(Tally)
        self.lost = Tally()
        self.stalled, self.idle = Tally(), Tally()
        """GPUs of tasks that run, but wait for the rest of their gang or have no more to do."""
        self.all: list[Training] = []
        self.on_kept: list[Callable[[Workload, int, int, float], None]] = []
        """Called with each stretch of a job's work that is kept: its times and its GPUs."""


class Training:
    wake_ns = 0

    def __init__(self, jobs: Jobs, job: Workload, facts: JobSimulation) -> None:
        self.start_ns, self.state_mib = facts.start, facts.state
        self.offload: str = job.spec.offload
        self.step_ns = 0 if self.offload == "driver" else facts.step
        self.submitted_ns, self._job = job.submitted_ns, job
        self.started_ns: int | None = None
        self.finished_ns: int | None = None
        """When its work was done."""
        self._has_idle_timeout = bool(job.job.idle_timeout)
        self._jobs, self._facts, self._min_nodes = jobs, facts, job.job.nodes.min
        gpus = job.shape.gpus * (job.shape.milli or WHOLE_GPU) * self._min_nodes / WHOLE_GPU
        self.size: Size = (self._min_nodes > 1, gpus)
        self.tasks: list[Task] = []
        self._working: list[Task] = []
        self._share = 1.0
        """The part of the time that replicas on its GPUs leave to it."""
        self._rate = self._gpus = 0.0
        self._stalled = self._idle_gpus = 0.0
        self._since_ns = self._turn = 0
        self._done = self._saved = 0.0
        """Work, in nanoseconds at its smallest size."""
        self._stretches: list[tuple[int, int, float, float]] = []
        """Since it last lost work: from when to when, at what rate and on how many GPUs."""
        jobs.all.append(self)

    @property
    def advancing(self) -> bool:
        return self._rate > 0

    def rest_of_step_ns(self) -> int:
        if not self.step_ns or self.finished_ns is not None:
            return 0
        done = self._done + (self._jobs.clock.now - self._since_ns) * self._rate
        return round(-done % self.step_ns)

    def launched(self, task: Task) -> None:
        self.tasks.append(task)
        if self.started_ns is None:
            self.started_ns = self._jobs.clock.now

    def works(self, task: Task) -> None:
        self._working.append(task)
        self._pace()
        if self.finished_ns is not None:
            self._idle(task)

    def rests(self, task: Task) -> None:
        self._working.remove(task)
        self._pace()

    def exited(self, task: Task) -> None:
        self.tasks.remove(task)
        if self.finished_ns is None and len(self.tasks) < self._min_nodes:
            self._lose(self._done - self._saved)

    def set_share(self, share: float) -> None:
        if share != self._share:
            self._share = share
            self._pace()

    def close(self) -> None:
        """Count the work that it has done and not lost."""
        self._settle()
        for from_ns, to_ns, _, gpus in self._stretches:
            self._jobs.kept[self.size].add(from_ns, to_ns, gpus)
            for kept in self._jobs.on_kept:
                kept(self._job, from_ns, to_ns, gpus)
        self._stretches.clear()

    def _settle(self) -> None:
        now = self._jobs.clock.now
        if self._rate and now > self._since_ns:
            self._done += (now - self._since_ns) * self._rate
            self._stretches.append((self._since_ns, now, self._rate, self._gpus))
            if every := self._facts.checkpoint_every:
                self._saved = (self._done + 1) // every * every
        self._since_ns = now

    def _pace(self) -> None:
        members = len(self._working)
        self._count_unproductive(members)
        share = self._share if members >= self._min_nodes and self.finished_ns is None else 0
        if (rate := share * members / self._min_nodes) == self._rate:
            return
        self._settle()
        self._rate, self._turn = rate, self._turn + 1
        if rate:
            self._gpus = share * members * self._working[0].gpus
            self._jobs.clock.at(self._reaches(self._facts.duration), self._finish, self._turn)
            self._await_checkpoint(self._saved)

    def _count_unproductive(self, members: int) -> None:
        is_done, jobs = self.finished_ns is not None, self._jobs
        unproductive = members and (is_done or members < self._min_nodes)
        gpus = members * self._working[0].gpus if unproductive else 0.0
        stalled, idle = (0.0, gpus) if is_done else (gpus, 0.0)
        if stalled != self._stalled:
            jobs.stalled.shift(jobs.clock.now, stalled - self._stalled)
        if idle != self._idle_gpus:
            jobs.idle.shift(jobs.clock.now, idle - self._idle_gpus)
        self._stalled, self._idle_gpus = stalled, idle

    def _reaches(self, work: float) -> int:
        return min(self._since_ns + ceil((work - self._done) / self._rate), NEVER - 1)

    def _await_checkpoint(self, last: float) -> None:
        work = last + self._facts.checkpoint_every
        if last < work < self._facts.duration:
            self._jobs.checkpoints.at(self._reaches(work), self._checkpoint, self._turn, work)

    def _checkpoint(self, turn: int, work: float) -> None:
        if turn == self._turn:
            for task in self._working:
                task.saved_ns = self._jobs.checkpoints.now
                self._jobs.agents.tell(task)
            self._await_checkpoint(work)

    def _finish(self, turn: int) -> None:
        if turn == self._turn:
            self.finished_ns = self._jobs.clock.now
            self.close()
            for task in list(self.tasks):
                if self._facts.then == "idle":
                    self._idle(task)
                else:
                    self._jobs.agents.exit(task, 0)
            self._pace()

    def _idle(self, task: Task) -> None:
        if self._has_idle_timeout:
            self._jobs.idle_reports.begin(task)

    def _lose(self, work: float) -> None:
        self._done = self._saved
        while work > 1 and self._stretches:
            from_ns, to_ns, rate, gpus = self._stretches.pop()
            cut_ns = max(from_ns, to_ns - round(work / rate))
            self._jobs.lost.add(cut_ns, to_ns, gpus)
            work -= (to_ns - from_ns) * rate
            if cut_ns > from_ns:
                self._stretches.append((from_ns, cut_ns, rate, gpus))
        self.close()
