"""What a NAME stands for."""

from tidelane.model.errors import NotFound
from tidelane.model.identity import Identity
from tidelane.model.records import Workload
from tidelane.model.states import WorkloadState
from tidelane.server.context import Context


def resolve(server: Context, caller: Identity, name: str) -> list[Workload]:
    """One workload, or all the jobs of an array."""
    owner, _, bare = name.replace("/", ":").rpartition(":")
    found = by_id(server, name) or latest(server, owner or caller.user, bare)
    if not found:
        array = latest(server, owner or caller.user, bare.rpartition(".")[0])
        found = [job for job in array if job.name == bare]
    if not found:
        others = [w.owner for w in server.state.workloads.values() if w.name == bare]
        hint = f'Did you mean "{others[0]}/{bare}"?' if others else 'See "tidelane ps -a".'
        raise NotFound(f'there is no workload "{name.replace(":", "/")}". {hint}')
    return found


def by_id(server: Context, id_: str) -> list[Workload]:
    state = server.state
    if id_ in state.workloads:
        return [state.workloads[id_]]
    known = {workload.id: workload for workload in server.archive.by_id(id_)}
    known |= {each: state.workloads[each] for each in state.arrays[id_]}
    return sorted(known.values(), key=lambda workload: workload.number)


def latest(server: Context, owner: str, name: str) -> list[Workload]:
    named = [server.state.workloads[id_] for id_ in server.state.by_name[owner, name]]
    named += server.archive.latest(owner, name)
    newest = max(named, key=lambda w: (w.submitted_ns, w.number), default=None)
    if newest is None:
        return []
    return by_id(server, newest.array) if newest.array else [newest]


def telling(workloads: list[Workload]) -> Workload:
    """The job that speaks for an array: one that has not ended, else one that did not succeed."""
    return min(
        workloads, key=lambda w: (w.finished_ns is not None, w.outcome is WorkloadState.SUCCEEDED)
    )
