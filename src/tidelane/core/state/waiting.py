"""Jobs that are ready to start, in lines of equal requests.

When the first of a line does not fit, neither do the others, so a round costs as much for fifty
thousand waiting jobs as for fifty.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

from tidelane.model.amounts import Span
from tidelane.model.records import Workload
from tidelane.model.shape import Shape

Rank = tuple[bool, int]
"""Whether it is online, then its priority. Work may preempt only work of a lower rank."""


def rank_of(workload: Workload) -> Rank:
    return workload.spec.tier == "online", workload.spec.priority


class Request(NamedTuple):
    """All that decides whether a job can start, but for its time limit."""

    rank: Rank
    interactive: bool
    queue: str
    owner: str
    shape: Shape
    nodes: Span
    within: str | None
    preemptible: bool


def request_of(workload: Workload) -> Request:
    job = workload.job
    return Request(
        rank_of(workload),
        job.idle_timeout is not None,
        job.queue,
        workload.owner,
        workload.shape,
        job.nodes,
        job.within,
        job.preemption != "never",
    )


class Waiting:
    def __init__(self) -> None:
        self.lines: dict[Request, list[tuple[int, str]]] = {}
        """The number and id of each job, oldest first."""
        self.request_by_id: dict[str, Request] = {}

    def add(self, workload: Workload) -> None:
        if workload.id not in self.request_by_id:
            request = self.request_by_id[workload.id] = request_of(workload)
            insort(self.lines.setdefault(request, []), (workload.number, workload.id))

    def discard(self, workload: Workload) -> None:
        if request := self.request_by_id.pop(workload.id, None):
            line = self.lines[request]
            del line[bisect_left(line, (workload.number, workload.id))]
            if not line:
                del self.lines[request]
