"""Who waits for whom, which jobs each array has, and where work is left over for a later step."""

from collections import OrderedDict

from tidelane.core.state.grouping import Grouping
from tidelane.core.state.store import StateStore
from tidelane.model.records import JobArray, Workload


class Dependencies:
    """All of it follows from the records, so a restart takes up the backlog where it was."""

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self.dependents: Grouping[str] = Grouping()
        """By the job or array that they wait for."""
        self.needing_success: Grouping[str] = Grouping()
        """The part of those that an array's first failure settles."""
        self.unfinished: Grouping[str] = Grouping()
        """The jobs of each array that have been made and have not finished."""
        self.throttled: Grouping[str] = Grouping()
        """The part of those that wait for their turn."""
        self.backlog: OrderedDict[str, None] = OrderedDict()
        """Jobs and arrays that may have dependents to settle or jobs to sweep, in turn."""
        self.new_sweeps: dict[str, None] = {}
        """Arrays whose sweep has begun again in this step."""
        store.watch(Workload, self._index_workload)
        store.watch(JobArray, self._index_array)

    def _index_workload(self, before: Workload | None, after: Workload | None) -> None:
        job = after or before
        assert job
        waited, waits = before.waits_for if before else (), after.waits_for if after else ()
        if waited is not waits:
            for dependency in waited:
                self.dependents.discard(dependency.workload, job.id)
                self.needing_success.discard(dependency.workload, job.id)
            for dependency in waits:
                self.dependents.add(dependency.workload, job.id)
                if dependency.needs == "success":
                    self.needing_success.add(dependency.workload, job.id)
                awaited = None if before else self._store.submitted(dependency.workload)
                if awaited and (awaited.finished_ns is not None or isinstance(awaited, JobArray)):
                    self.backlog[awaited.id] = None
        if job.finished_ns is not None and self.dependents[job.id]:
            self.backlog[job.id] = None
        if job.array:
            unfinished = after is not None and after.finished_ns is None
            self.unfinished.set(job.array, job.id, unfinished)
            self.throttled.set(job.array, job.id, unfinished and job.throttled)

    def _index_array(self, before: JobArray | None, after: JobArray | None) -> None:
        if after:
            self.backlog[after.id] = None
            if before and after.swept < before.swept:
                self.new_sweeps[after.id] = None
