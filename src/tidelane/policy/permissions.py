"""What a member may ask for: which queues and data sets, which tier and how high a priority."""

from tidelane.core.queries import ClusterState
from tidelane.model.errors import Problem
from tidelane.model.identity import Identity
from tidelane.model.specs.access import GrantSpec
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.workloads import WorkloadSpec

HIGHEST_UNGRANTED_PRIORITY = 10


def lineage(state: ClusterState, queue: str) -> list[QueueSpec]:
    """A declared queue and those above it, nearest first."""
    line: list[QueueSpec] = []
    name: str | None = queue
    while (found := state.declarations.get(f"queue/{name}")) and found.spec not in line:
        assert isinstance(found.spec, QueueSpec)
        line.append(found.spec)
        if (name := found.spec.parent) is None:
            break
    return line


def may_use(state: ClusterState, caller: Identity, queue: str) -> bool:
    """A queue that lists no members has those of the nearest queue above it that does."""
    members = next((q.members for q in lineage(state, queue) if q.members is not None), ("*",))
    return caller.admin or caller.among(members)


def open_queues(state: ClusterState, caller: Identity) -> list[str]:
    names = sorted({"default", *(queue.name for queue in state.declared(QueueSpec))})
    return [name for name in names if may_use(state, caller, name)]


def _closed_data(state: ClusterState, caller: Identity, spec: WorkloadSpec) -> list[Problem]:
    return [
        Problem(f"{caller.user} may not use {dataset.name}. Ask an admin to add you.", "data")
        for dataset in filter(None, map(state.data.datasets.get, spec.data))
        if dataset.members is not None and not caller.among(dataset.members)
    ]


def overreach(state: ClusterState, caller: Identity, spec: WorkloadSpec) -> list[Problem]:
    if caller.admin:
        return []
    if not may_use(state, caller, spec.queue):
        queues = open_queues(state, caller)
        way_out = f"Use {' or '.join(queues[:5])}, or ask" if queues else "Ask"
        message = f"{caller.user} is not a member of {spec.queue}. {way_out} an admin to add you."
        return [Problem(message, "queue")]
    grants = [
        grant
        for grant in state.declared(GrantSpec)
        if caller.among(grant.to) and grant.queue in (None, spec.queue)
    ]
    problems = _closed_data(state, caller, spec)
    if spec.tier == "online" and not any(grant.online for grant in grants):
        message = 'the online tier is an admin\'s to grant. Ask for that, or write "tier: offline".'
        problems.append(Problem(message, "tier"))
    highest = max([HIGHEST_UNGRANTED_PRIORITY, *(grant.priority for grant in grants)])
    if spec.priority > highest:
        message = f"a priority above {highest} is an admin's to grant. Ask for that, or lower it."
        problems.append(Problem(message, "priority"))
    return problems
