"""Making an eviction cost a Kubernetes Job nothing: not its result, not a retry, not its place."""

import heapq

from tidelane.model.changes import Decision
from tidelane.model.records import Workload
from tidelane.model.states import WorkloadState
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.objects import Pod

_TRACKING = "batch.kubernetes.io/job-tracking"
MAX_REMEMBERED = 10_000


async def leave_uncounted(api: Api, pod: Pod) -> None:
    """The Job controller counts only pods with its finalizer, and removes it so when it suspends.

    Otherwise a trainer that saves and exits with 0 would complete its Job, and any other exit
    would double the Job's back-off.
    """
    if _TRACKING in pod.metadata.finalizers:
        # While a disruption budget keeps it, it may yet finish, and that has to count.
        await api.evict(pod.path, pod.uid, dry_run=True)
        kept = [name for name in pod.metadata.finalizers if name != _TRACKING]
        seen = pod.metadata.resource_version
        await api.call(
            "PATCH", pod.path, {"metadata": {"resourceVersion": seen, "finalizers": kept}}
        )


class Places:
    """Where evicted pods stood in the order of submission, for the pods that replace them."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, str], list[int]] = {}

    def committed(self, decision: Decision) -> None:
        for change in decision.changes:
            before, job = change.before, change.after
            ended = isinstance(job, Workload) and job.outcome is WorkloadState.CANCELLED
            if ended and isinstance(before, Workload) and not (before.outcome or before.is_service):
                self.keep(before.owner, before.spec.labels, before.number)

    def keep(self, owner: str, labels: dict[str, str], number: int) -> None:
        if number and (controller := labels.get(label_keys.CONTROLLER)):
            heapq.heappush(self._numbers.setdefault((owner, controller), []), number)
            if len(self._numbers) > MAX_REMEMBERED:
                del self._numbers[next(iter(self._numbers))]

    def take(self, owner: str, labels: dict[str, str]) -> int:
        """0 if there is none."""
        numbers = self._numbers.get((owner, labels.get(label_keys.CONTROLLER, "")))
        return heapq.heappop(numbers) if numbers else 0
