"""An array's limit on parallel jobs, as chains in which each job waits for the one before."""

from msgspec.structs import replace

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Dependency, Workload


def is_on_array(dependency: Dependency, array: str) -> bool:
    return bool(array) and dependency.workload.rpartition(".")[0] == array


def leave_throttle(state: ClusterState, job: Workload) -> None:
    """The job behind one that ends before its turn waits for the job in front."""
    if in_front := _in_front(job):
        for behind in _behind(state, job):
            _wait_for(state, behind, in_front)


def refill_throttle(state: ClusterState, ended: Workload) -> None:
    """A lane that has run out takes over the rest of a slower one."""
    if ended.array and ended.job.array_parallel and not _behind(state, ended):
        jobs = (state.workloads[id_] for id_ in state.arrays[ended.array])
        if waiting := next(filter(_in_front, jobs), None):
            _wait_for(state, waiting, ())


def _in_front(job: Workload) -> tuple[Dependency, ...]:
    return tuple(d for d in job.waits_for if is_on_array(d, job.array))


def _behind(state: ClusterState, job: Workload) -> list[Workload]:
    dependents = (state.workloads[id_] for id_ in state.dependents[job.id])
    return [other for other in dependents if other.array == job.array]


def _wait_for(state: ClusterState, job: Workload, in_front: tuple[Dependency, ...]) -> None:
    others = tuple(d for d in job.waits_for if not is_on_array(d, job.array))
    state.put(replace(job, waits_for=others + in_front))
