"""What applying a whole folder means beyond its specs: what goes, and what work ends with it."""

from tidelane.core.admission.declarations import undeclare
from tidelane.core.lifecycle.submission import cancel, is_active
from tidelane.core.provisioning.termination import above_limit
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pools import declared_pool
from tidelane.model.errors import Problem, Refused
from tidelane.model.events import Apply
from tidelane.model.fleet import Machine
from tidelane.model.identity import KUBERNETES
from tidelane.model.records import Declaration, template_of
from tidelane.model.specs.base import Spec
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.reservation import ReservationSpec
from tidelane.model.states import LEAVING
from tidelane.model.units import counted
from tidelane.model.views import Applied


def ended_by(state: ClusterState, spec: Spec) -> list[str]:
    """The running work that declaring this would stop. Call it before, since it may refuse."""
    if not isinstance(spec, PoolSpec):
        return []
    machines = state.pools.machines_of(spec.name)
    before = declared_pool(state, spec.name) or next((m.last_spec for m in machines), None)
    for field, value in spec.anchors.items() if before and before.borrows and machines else ():
        if before and value != before.anchors.get(field):
            message = (
                f"the pool holds {counted(len(machines), 'node')} that this change would lose. "
                'Apply it with "nodes: 0" first, or give the new pool another name.'
            )
            raise Refused(Problem(message, field))
    return _work_on(state, above_limit(state, machines, spec.nodes.max))


def remove_declaration(state: ClusterState, kind: str, name: str) -> Applied:
    pool = declared_pool(state, name) if kind == "pool" else None
    machines = state.pools.machines_of(name) if pool and pool.borrows else []
    undeclare(state, kind, name)
    return Applied(kind, name, "deleted", ends=_work_on(state, machines))


def prune(state: ClusterState, event: Apply) -> list[Applied]:
    """Remove what the caller has applied before and leaves out now.

    An admin owns every declaration but those that are kept in Kubernetes.
    """
    kept = {f"{each.spec.type}/{each.spec.name}" for each in event.submissions}
    kept |= {each.id for each in state.declarations.values() if each.owner == KUBERNETES.user}
    results: dict[str, Applied] = {}
    own = [
        i for (owner, _), ids in state.by_name.groups.items() if owner == event.owner for i in ids
    ]
    for submitted in filter(None, map(state.submitted, own)):
        work = template_of(submitted)
        key = f"{work.spec.type}/{work.name}"
        if not (work.ad_hoc or key in kept) and is_active(submitted):
            gone = results.setdefault(key, Applied(work.spec.type, work.name, "deleted", work.id))
            gone.ends.extend(w.name for w in state.placed_jobs(work.id) if w.outcome is None)
            cancel(state, submitted, "pruned")
    unwanted = [d for d in state.declarations.values() if event.admin and d.id not in kept]
    for declaration in sorted(
        unwanted, key=lambda d: (not _is_reservation(d), -_depth(state, d), d.id)
    ):
        spec = declaration.spec
        results[declaration.id] = remove_declaration(state, spec.type, spec.name)
    return list(results.values())


def _is_reservation(declaration: Declaration) -> bool:
    """It goes before the queue that it is for."""
    return isinstance(declaration.spec, ReservationSpec)


def _depth(state: ClusterState, declaration: Declaration) -> int:
    """A queue can go only after its children."""
    spec = declaration.spec
    parent = isinstance(spec, QueueSpec) and state.declarations.get(f"queue/{spec.parent}")
    return 1 + _depth(state, parent) if parent else 0


def _work_on(state: ClusterState, machines: list[Machine]) -> list[str]:
    infos = (state.node_infos[machine.id] for machine in machines if machine.id in state.node_infos)
    placed = (a for info in infos for a in info.allocations.values() if a.stage not in LEAVING)
    return sorted({state.workloads[allocation.workload].name for allocation in placed})
