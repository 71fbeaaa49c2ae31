"""What keeps a workload from starting, with numbers, and what would let it."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from tidelane.core.placement.domains import by_domain
from tidelane.core.placement.scoring import NodeClass
from tidelane.core.placement.search import feasible_nodes, needed_until_ns, selector_of
from tidelane.core.quota.limits import admission_hold_on, gpu_milli, headroom_for, is_short_of_quota
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import accepts, fits, usable_devices
from tidelane.model.errors import suggestion
from tidelane.model.records import Workload
from tidelane.model.shape import Shape
from tidelane.model.specs.queue import ANY_MODEL
from tidelane.model.units import NEVER, WHOLE_GPU, counted, format_milli, format_size, roughly


class PendingReason(NamedTuple):
    reason: str
    remedies: tuple[str, ...] = ()


class PendingReasons:
    """Equal requests meet the same obstacle, so a list of thousands works out only a few."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._known: dict[Hashable, PendingReason] = {}
        self._as_of = (0, 0)

    def of(self, workload: Workload) -> PendingReason:
        state = self._state
        if self._as_of != (state.now, state.swaps):
            self._as_of, self._known = (state.now, state.swaps), {}
        request = state.pending.key_by_id.get(workload.id)
        key = (request, workload.job.max_duration) if request else workload.id
        if key not in self._known:
            self._known[key] = next(filter(None, (find(state, workload) for find in _CAUSES)))
        return self._known[key]


def _members(workload: Workload) -> int:
    return 1 if workload.is_service else workload.job.nodes.min


def _admission_hold(state: ClusterState, workload: Workload) -> PendingReason | None:
    hold = admission_hold_on(state, workload)
    return PendingReason(hold.reason, ("Ask an admin, or use another queue.",)) if hold else None


def _no_such_node(state: ClusterState, workload: Workload) -> PendingReason | None:
    if not state.node_infos:
        return PendingReason("no node has joined yet", ('Start one with "tidelane agent".',))
    shape, selector = workload.shape, selector_of(state, workload)
    classes = state.node_indexes[selector].classes()
    if not classes:
        wanted = ", ".join(f"{label}={value}" for label, value in selector)
        if closed := [info for info in state.node_infos.values() if info.matches(selector)]:
            first = closed[0].node
            where = f"every node with {wanted}" if selector else "every node"
            reason = f"{where} is closed to new work ({first.id}: {first.closed or 'silent'})"
            return PendingReason(reason, ('See "tidelane nodes", and undrain or revive one.',))
        return PendingReason(f"no node has {wanted}", ("Change its selector, or label a node.",))
    able = [each for each in classes if fits(each.kind.empty, each.kind.hardware, shape)]
    lasting = [each for each in able if each.kind.expires_ns > needed_until_ns(state, workload)]
    nodes = sum(len(each.infos) for each in lasting)
    if nodes >= _members(workload):
        return None
    if len(lasting) < len(able):
        left = roughly(
            max(each.kind.expires_ns for each in able if each not in lasting) - state.now
        )
        reason = f"its time limit is longer than the nodes are lent for ({left} at most)"
        return PendingReason(reason, (f"Set max_duration to less than {left}.",))
    reason = f"it needs {counted(_members(workload), 'node')} with {_needs(shape)}"
    return PendingReason(
        f"{reason}, and the fleet has {nodes} open", ("Ask for less, or add nodes.",)
    )


def _no_such_domain(state: ClusterState, workload: Workload) -> PendingReason | None:
    if workload.is_service or not (within := workload.job.within):
        return None
    if not state.capacity.labels.get(within):
        known = [label for label, values in state.capacity.labels.items() if values]
        remedy = f"Change within, or label the nodes. {suggestion(within, known)}".strip()
        return PendingReason(f'no node has the label "{within}"', (remedy,))
    if (most := state.feasibility.widest(workload)) >= _members(workload):
        return None
    nodes = f"{counted(_members(workload), 'node')} with {_needs(workload.shape)}"
    return PendingReason(
        f"it needs {nodes} in one {within}, and the largest has {most} open",
        (f'Write "prefer_within: {within}" in place of within.',),
    )


def _quota(state: ClusterState, workload: Workload) -> PendingReason | None:
    headroom = headroom_for(state, workload, planned=True)
    if headroom is None or not is_short_of_quota(state, workload):
        return None
    milli = gpu_milli(workload)
    more = f"and it needs {format_milli(milli)} more"
    for model in +state.capacity.gpus:
        if accepts(workload.shape.models, model) and (account := headroom.binding(model, milli)):
            gpus = "GPUs" if account.model == ANY_MODEL else f"{account.model} GPUs"
            held, limit = format_milli(account.planned), format_milli(account.limit)
            excess = format_milli(account.planned + milli - account.limit)
            return PendingReason(
                f"queue {account.queue} holds {held} of its limit of {limit} {gpus}, {more}",
                (
                    f"Wait for {excess} of the queue's {gpus} to come free.",
                    "Give it a higher priority than other work in its queue.",
                    f"Ask an admin to raise the limit of {account.queue}.",
                ),
            )
    queue = state.queues[workload.spec.queue]
    guarantee = format_milli(max(account.guarantee for account in queue.accounts))
    return PendingReason(
        f"work that is never preempted cannot borrow: queue {queue.name} holds "
        f"{format_milli(queue.gpus.planned)} GPUs and is guaranteed {guarantee}, {more}",
        ('Write "preemption: evict" or "suspend" to let it borrow.',),
    )


def _earmarked(state: ClusterState, workload: Workload) -> PendingReason | None:
    if (earmark := state.earmarks.against(workload)) is None:
        return None
    first, account = earmark
    return PendingReason(
        f"queue {account.queue} holds {format_milli(account.planned)} of its limit of "
        f"{format_milli(account.limit)} GPUs, and {format_milli(gpu_milli(first))} are kept for "
        f"{first.name}, which is ahead of it",
        (f"Give it a higher priority than {first.name}.",),
    )


def _no_room(state: ClusterState, workload: Workload) -> PendingReason | None:
    shape, members = workload.shape, _members(workload)
    found = list(feasible_nodes(state, workload, ()))
    within = None if workload.is_service else workload.job.within
    remedies = ["Wait for running work to end, or give it a higher priority than that work."]
    if within and len(found) >= members:
        most = max(map(len, by_domain(found, within)), default=0)
        if most >= members:
            return None
        reason = f"it needs {counted(members, 'node')} in one {within}; the best has room on {most}"
        return PendingReason(
            reason, (*remedies, f'Write "prefer_within: {within}" in place of within.')
        )
    if len(found) >= members:
        return None
    if members > 1:
        reason = f"it needs {members} nodes with {_needs(shape)} free, and there "
        reason += {0: "is none", 1: "is 1"}.get(len(found), f"are {len(found)}")
        elastic = [f'Write "nodes: {len(found)}..{members}" to start smaller.'] if found else []
        return PendingReason(reason, (*remedies, *elastic))
    classes = state.node_indexes[selector_of(state, workload)].classes()
    usable = [(len(usable_devices(c.free, c.kind.hardware, shape)), c) for c in classes]
    if (most := max(count for count, _ in usable)) >= shape.gpus:
        return _host_is_full(shape, [each for count, each in usable if count >= shape.gpus])
    total = sum(count * len(each.infos) for count, each in usable)
    reason = f"it needs {_gpus(shape)} on one node; "
    if total > most:
        reason += f"{total} are free, but at most {most} on one node"
    else:
        reason += f"{total} {'is' if total == 1 else 'are'} free" if total else "none is free"
    smaller = [f'Ask for "gpu: {most}", which is free now.'] if most else []
    return PendingReason(reason, (*remedies, *smaller))


def _host_is_full(shape: Shape, classes: list[NodeClass]) -> PendingReason:
    where = "a node with its GPUs free" if shape.gpus else "a node"
    amounts: list[tuple[str, int, int, Callable[[int], object]]] = [
        ("cpu", shape.cpu_milli, max(c.free.cpu_milli for c in classes), format_milli),
        ("memory", shape.memory_mib, max(c.free.memory_mib for c in classes), format_size),
    ]
    for name, count in shape.resources:
        most = max(dict(each.free.resources).get(name, 0) for each in classes)
        amounts.append((name, count, most, str))
    for name, wanted, most, shown in amounts:
        if wanted > max(most, 0):
            reason = f"it needs {name} {shown(wanted)}; the most left on {where} is "
            remedy = f"Ask for less {name}, or wait for running work to end."
            return PendingReason(f"{reason}{shown(max(most, 0))}", (remedy,))
    return PendingReason(
        f"no one node has {_needs(shape)} free", ("Wait for running work to end.",)
    )


def _kept_for_another(state: ClusterState, workload: Workload) -> PendingReason:
    kept = next(filter(None, (f.reservation for f in state.fronts.before(workload))), None)
    if kept is None or kept.job.id == workload.id or state.is_placed(kept.job.id):
        return PendingReason("the free room is kept for work that is ahead of it")
    reason = f"the free room is kept for {kept.job.name}, which is ahead of it"
    if kept.start_ns == NEVER:
        return PendingReason(reason, (f"Give it a higher priority than {kept.job.name}.",))
    left = roughly(kept.start_ns - state.now)
    remedy = f"Set max_duration to less than {left}, and it may run first."
    return PendingReason(f"{reason} and starts in {left}", (remedy,))


def _gpus(shape: Shape) -> str:
    gpu = f"{' or '.join(shape.models)} GPU".strip()
    memory = format_size(shape.gpu_memory_mib)
    if not shape.milli:
        return f"{memory} of a {gpu}"
    part = shape.milli < WHOLE_GPU
    amount = f"{format_milli(shape.milli)} of a {gpu}" if part else counted(shape.gpus, gpu)
    return f"{amount} with {memory}" if shape.gpu_memory_mib else amount


def _needs(shape: Shape) -> str:
    needs = [_gpus(shape)] if shape.gpus else []
    needs += [counted(format_milli(shape.cpu_milli), "core")] if shape.cpu_milli else []
    needs += [f"{format_size(shape.memory_mib)} of memory"] if shape.memory_mib else []
    return ", ".join(needs + [f"{count} {name}" for name, count in shape.resources]) or "room"


_CAUSES = (
    _admission_hold,
    _no_such_node,
    _no_such_domain,
    _quota,
    _earmarked,
    _no_room,
    _kept_for_another,
)
