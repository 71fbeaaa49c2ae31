"""Where jobs have lately failed and succeeded, to tell a bad node from a bad job."""

from collections.abc import Hashable
from dataclasses import dataclass

from tidelane.model.records import Workload
from tidelane.model.units import HOUR

REMEMBERED_NS = HOUR
MAX_PER_NODE = 32


def kind_of_job(job: Workload) -> Hashable:
    """Jobs of one kind are expected to fare alike: an array's, or one user's of one command."""
    return job.array or (job.owner, job.spec.run)


@dataclass(slots=True)
class Failure:
    kind: Hashable
    owner: str
    at_ns: int
    took_ns: int
    worked_elsewhere: bool = False
    """A job of its kind has since succeeded on another node."""


class JobFailures:
    """Not journaled: after a restart the count begins again."""

    def __init__(self) -> None:
        self.streaks: dict[str, dict[str, Failure]] = {}
        """By node and then by job, the failures since the node's last success."""
        self._failed_on: dict[Hashable, dict[str, int]] = {}
        """By kind, when it last failed on each node. The kind that failed last comes last."""

    def failed(self, node: str, job: Workload, now_ns: int, took_ns: int) -> None:
        kind, since_ns = kind_of_job(job), now_ns - REMEMBERED_NS
        earlier = [(i, f) for i, f in self.streaks.get(node, {}).items() if f.at_ns > since_ns]
        self.streaks[node] = dict(earlier[1 - MAX_PER_NODE :])
        self.streaks[node][job.id] = Failure(kind, job.owner, now_ns, took_ns)
        self._failed_on[kind] = nodes = self._failed_on.pop(kind, {})
        nodes[node] = now_ns
        while max(self._failed_on[oldest := next(iter(self._failed_on))].values()) <= since_ns:
            del self._failed_on[oldest]

    def succeeded(self, node: str, job: Workload) -> list[str]:
        """Returns the nodes that this speaks against."""
        self.streaks.pop(node, None)
        kind = kind_of_job(job)
        suspects = [name for name in self._failed_on.get(kind, ()) if name in self.streaks]
        if len(suspects) > 1:
            return []
        for name in suspects:
            for failure in self.streaks[name].values():
                failure.worked_elsewhere |= failure.kind == kind
        return suspects

    def only_on(self, node: str, now_ns: int) -> list[Failure]:
        """Of its streak, those whose kind has failed on no other node."""
        return [
            failure
            for failure in self.streaks.get(node, {}).values()
            if failure.at_ns > now_ns - REMEMBERED_NS
            if len(self._failed_on.get(failure.kind, ())) == 1
        ]
