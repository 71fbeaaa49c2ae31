"""A job's progress: the work that it does, saves and loses."""

from collections import defaultdict
from math import ceil

from tidelane.model.records import Workload
from tidelane.model.specs.simulation import JobSimulation
from tidelane.model.units import NEVER, WHOLE_GPU
from tidelane.sim.agents import Agents, Task
from tidelane.sim.clock import Clock
from tidelane.sim.tally import Tally

Size = tuple[bool, float]
"""Whether a job spans nodes, and its GPUs in all."""


class Jobs:
    """What all the jobs of a run have in common."""

    def __init__(self, clock: Clock, agents: Agents) -> None:
        self.clock, self.agents = clock, agents
        self.checkpoints = Clock()
        """Kept apart, since their reports can wait for the next step: none calls for a decision."""
        self.kept: dict[Size, Tally] = defaultdict(Tally)
        self.lost = Tally()
        self.jobs: list[Training] = []


class Training:
    wake_ns = 0

    def __init__(self, shop: Jobs, job: Workload, facts: JobSimulation) -> None:
        self.start_ns, self.state_mib = facts.start, facts.state
        self.offload: str = job.spec.offload
        self.submitted_ns = job.submitted_ns
        self.started_ns: int | None = None
        self.finished_ns: int | None = None
        self._shop, self._facts, self._least = shop, facts, job.job.nodes.min
        gpus = job.shape.gpus * (job.shape.milli or WHOLE_GPU) * self._least / WHOLE_GPU
        self.size: Size = (self._least > 1, gpus)
        self.tasks: list[Task] = []
        self._working: list[Task] = []
        self._share = 1.0
        self._rate = self._gpus = 0.0
        self._since_ns = self._turn = 0
        self._done = self._saved = 0.0
        """Work, in nanoseconds at its smallest size."""
        self._stretches: list[tuple[int, int, float, float]] = []
        """Since it last lost work: from when to when, at what rate and on how many GPUs."""
        shop.jobs.append(self)

    @property
    def advancing(self) -> bool:
        return self._rate > 0

    def launched(self, task: Task) -> None:
        self.tasks.append(task)
        if self.started_ns is None:
            self.started_ns = self._shop.clock.now

    def works(self, task: Task) -> None:
        self._working.append(task)
        self._pace()

    def rests(self, task: Task) -> None:
        self._working.remove(task)
        self._pace()

    def exited(self, task: Task) -> None:
        self.tasks.remove(task)
        if self.finished_ns is None and len(self.tasks) < self._least:
            self._lose(self._done - self._saved)

    def leave(self, share: float) -> None:
        """The part of the time that replicas on its GPUs leave to it."""
        if share != self._share:
            self._share = share
            self._pace()

    def close(self) -> None:
        """Count the work that it has done and not lost."""
        self._settle()
        for from_ns, to_ns, _, gpus in self._stretches:
            self._shop.kept[self.size].add(from_ns, to_ns, gpus)
        self._stretches.clear()

    def _settle(self) -> None:
        now = self._shop.clock.now
        if self._rate and now > self._since_ns:
            self._done += (now - self._since_ns) * self._rate
            self._stretches.append((self._since_ns, now, self._rate, self._gpus))
            if every := self._facts.checkpoint_every:
                self._saved = (self._done + 1) // every * every
        self._since_ns = now

    def _pace(self) -> None:
        members = len(self._working)
        share = self._share if members >= self._least and self.finished_ns is None else 0
        if (rate := share * members / self._least) == self._rate:
            return
        self._settle()
        self._rate, self._turn = rate, self._turn + 1
        if rate:
            self._gpus = share * members * self._working[0].gpus
            self._shop.clock.at(self._reaches(self._facts.duration), self._finish, self._turn)
            self._await_checkpoint(self._saved)

    def _reaches(self, work: float) -> int:
        return min(self._since_ns + ceil((work - self._done) / self._rate), NEVER - 1)

    def _await_checkpoint(self, last: float) -> None:
        work = last + self._facts.checkpoint_every
        if last < work < self._facts.duration:
            self._shop.checkpoints.at(self._reaches(work), self._checkpoint, self._turn, work)

    def _checkpoint(self, turn: int, work: float) -> None:
        if turn == self._turn:
            for task in self._working:
                task.saved_ns = self._shop.checkpoints.now
                self._shop.agents.tell(task)
            self._await_checkpoint(work)

    def _finish(self, turn: int) -> None:
        if turn == self._turn:
            self.finished_ns = self._shop.clock.now
            self.close()
            for task in list(self.tasks):
                self._shop.agents.exit(task, 0)

    def _lose(self, work: float) -> None:
        self._done = self._saved
        while work > 1 and self._stretches:
            from_ns, to_ns, rate, gpus = self._stretches.pop()
            cut_ns = max(from_ns, to_ns - round(work / rate))
            self._shop.lost.add(cut_ns, to_ns, gpus)
            work -= (to_ns - from_ns) * rate
            if cut_ns > from_ns:
                self._stretches.append((from_ns, cut_ns, rate, gpus))
        self.close()
