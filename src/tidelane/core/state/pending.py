"""Jobs that are ready to start, in lines of equal requests.

When the first of a line does not fit, neither do the others, so a round costs as much for fifty
thousand waiting jobs as for fifty.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

from tidelane.model.amounts import Span
from tidelane.model.records import Workload
from tidelane.model.shape import Shape

Priority = tuple[bool, int]
"""Whether it is online, then its priority. Work may preempt only work of a lower rank."""


def priority_of(workload: Workload) -> Priority:
    return workload.spec.tier == "online", workload.spec.priority


class SchedulingKey(NamedTuple):
    """All that decides whether a job can start, but for its time limit."""

    rank: Priority
    interactive: bool
    queue: str
    owner: str
    shape: Shape
    nodes: Span
    within: str | None
    preemption: str
    by_admin: bool
    offload: str
    time_limited: bool
    start_on: str


def scheduling_key(workload: Workload) -> SchedulingKey:
    job = workload.job
    return SchedulingKey(
        priority_of(workload),
        job.idle_timeout is not None,
        job.queue,
        workload.owner,
        workload.shape,
        job.nodes,
        job.within,
        job.preemption,
        workload.by_admin and job.preemption == "never",
        job.offload,
        job.max_duration is not None,
        "" if workload.attempt else workload.start_on,
    )


class PendingQueue:
    def __init__(self) -> None:
        self.lines: dict[SchedulingKey, list[tuple[int, str]]] = {}
        """The number and id of each job, oldest first."""
        self.key_by_id: dict[str, SchedulingKey] = {}
        self.untried: dict[SchedulingKey, None] = {}
        """Lines with a newcomer that might start although nothing has come free."""

    def add(self, workload: Workload) -> None:
        if workload.id in self.key_by_id:
            return
        request = scheduling_key(workload)
        if (line := self.lines.get(request)) is None:
            line = self.lines[request] = []
        else:
            request = self.key_by_id[line[0][1]]  # One object for the line saves memory.
        self.key_by_id[workload.id] = request
        insort(line, (workload.number, workload.id))
        if request.time_limited or line[0][1] == workload.id:
            self.untried[request] = None

    def discard(self, workload: Workload) -> bool:
        """Returns whether it was the first of its line."""
        if (request := self.key_by_id.pop(workload.id, None)) is None:
            return False
        line = self.lines[request]
        del line[place := bisect_left(line, (workload.number, workload.id))]
        if not line:
            del self.lines[request]
        return place == 0
