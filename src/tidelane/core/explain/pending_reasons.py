"""The cause that the scheduler recorded for a wait, in words, with numbers and remedies."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tidelane.core.explain.advance_reservations import (
    kept_out_by,
    reservation_in_the_way,
    ways_past,
)
from tidelane.core.explain.data import wait_for_data
from tidelane.core.placement.feasibility import needed_until_ns, selector_of
from tidelane.core.placement.lending import barred_nodes
from tidelane.core.quota.limits import admission_hold_on, unit_of
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_groups import NodeGroup
from tidelane.core.state.pending import Cause, Outcome
from tidelane.core.state.queues import QuotaAccount
from tidelane.core.state.resources import (
    SMALL_JOBS,
    all_free,
    fits,
    named_resources,
    usable_devices,
)
from tidelane.model.errors import suggestion
from tidelane.model.records import RESTORE_HOLD, Workload
from tidelane.model.shape import Shape
from tidelane.model.specs.node_choice import CHECKPOINTS_LABEL, describe_term
from tidelane.model.specs.queue import format_quota
from tidelane.model.units import NEVER, WHOLE_GPU, counted, format_milli, format_size, roughly


class PendingReason(NamedTuple):
    reason: str
    remedies: tuple[str, ...] = ()


def pending_reason(state: ClusterState, workload: Workload, outcome: Outcome) -> PendingReason:
    """A list of thousands of jobs works out only a few, since equal jobs wait for one reason."""
    key = state.pending.class_of.get(workload.id, workload.id), workload.time_limit_ns
    known = state.node_groups.remembered(state.now, state.swaps)
    if (key, outcome) not in known:
        words = _in_words(state, workload, outcome)
        words = _reserved_in_advance(state, workload, outcome) or words
        known[key, outcome] = words or PendingReason("waiting for the next scheduling cycle")
    reason: PendingReason = known[key, outcome]
    return reason


def _reserved_in_advance(
    state: ClusterState, workload: Workload, outcome: Outcome
) -> PendingReason | None:
    lacks_nodes = outcome.blocked in (Cause.NO_ROOM, Cause.UNSCHEDULABLE, Cause.DATA)
    if not (lacks_nodes and (found := reservation_in_the_way(state, workload))):
        return None
    return PendingReason(kept_out_by(state, found), tuple(ways_past(state, found, workload)))


def _in_words(state: ClusterState, workload: Workload, outcome: Outcome) -> PendingReason | None:
    if for_data := wait_for_data(state, workload, outcome.blocked):
        return PendingReason(*for_data)
    return _WORDS[outcome.blocked](state, workload, outcome) if outcome.blocked else None


def _admission_hold(state: ClusterState, workload: Workload, _: Outcome) -> PendingReason | None:
    hold = admission_hold_on(state, workload)
    if hold == RESTORE_HOLD:
        return PendingReason(hold.reason, ("Wait for that work to end.",))
    return PendingReason(hold.reason, ("Ask an admin, or use another queue.",)) if hold else None


def _unschedulable(state: ClusterState, workload: Workload, _: Outcome) -> PendingReason | None:
    if not state.node_infos:
        return PendingReason("no node has joined yet", ('Start one with "tidelane agent".',))
    shape, members, within = workload.shape, workload.spec.nodes.min, workload.spec.within
    if not (groups := _groups(state, workload)):
        return _no_open_node(state, workload)
    able = [group for group in groups if fits(all_free(group.hardware), group.hardware, shape)]
    lasting = Counter(
        {g: groups[g] for g in able if g.expires_ns > needed_until_ns(state, workload)}
    )
    nodes = f"{counted(members, 'node')} with {_needs(shape)}"
    if lasting.total() < members and len(lasting) < len(able):
        left = roughly(max(group.expires_ns for group in able if group not in lasting) - state.now)
        reason = f"its time limit is longer than the nodes are lent for ({left} at most)"
        return PendingReason(reason, (f"Set max_duration to less than {left}.",))
    if lasting.total() < members:
        reason = f"it needs {nodes}, and the fleet has {lasting.total()} open"
        return PendingReason(reason, ("Ask for less, or add nodes.",))
    if within and not state.capacity.labels.get(within):
        known = [label for label, values in state.capacity.labels.items() if values]
        remedy = f"Change within, or label the nodes. {suggestion(within, known)}".strip()
        return PendingReason(f'no node has the label "{within}"', (remedy,))
    if within and (widest := _widest_domain(lasting)) < members:
        reason = f"it needs {nodes} in one {within}, and the largest has {widest} open"
        return PendingReason(reason, (f'Write "prefer_within: {within}" in place of within.',))
    return None


def _no_open_node(state: ClusterState, workload: Workload) -> PendingReason:
    selector = selector_of(state, workload)
    wanted = ", ".join(describe_term(label, value) for label, value in selector)
    for info in state.node_infos.values():
        if info.matches(selector):
            where, node = f"every node with {wanted}" if selector else "every node", info.node
            reason = f"{where} is closed to new work ({node.id}: {node.closed or 'not responding'})"
            return PendingReason(reason, ('See "tidelane nodes", and undrain or revive one.',))
    remedies = ["Change its selector, or label a node."]
    if CHECKPOINTS_LABEL in dict(selector):
        remedies.append('Upgrade the agents, or remove "checkpoints".')
    return PendingReason(f"no node has {wanted}", tuple(remedies))


def _quota(state: ClusterState, workload: Workload, outcome: Outcome) -> PendingReason:
    account = outcome.account
    assert account
    held, needed = account.now + account.nominated, _needed(state, workload, account)
    more = f"and it needs {format_quota(account.resource, needed)} more"
    excess = format_quota(account.resource, max(held + needed - account.limit, 0))
    unit = unit_of(state, account.resource)
    return PendingReason(
        f"{_holds(state, account, held)}, {more}",
        (
            f"Wait for the queue's work to release {excess} {unit}.",
            "Give it a higher priority than other work in its queue.",
            f"Ask an admin to raise the limit of {account.queue}.",
        ),
    )


def _cannot_borrow(state: ClusterState, workload: Workload, outcome: Outcome) -> PendingReason:
    account = outcome.account
    assert account
    amounts = account.unpreemptible, account.guarantee, _needed(state, workload, account)
    held, guarantee, needed = (format_quota(account.resource, amount) for amount in amounts)
    return PendingReason(
        f"work that is never preempted cannot borrow: queue {account.queue} holds {held} "
        f"{unit_of(state, account.resource)} of such work and is guaranteed {guarantee}, "
        f"and it needs {needed} more",
        ('Write "preemption: evict" or "suspend" to let it borrow.',),
    )


def _quota_reserved(state: ClusterState, _: Workload, outcome: Outcome) -> PendingReason:
    account = outcome.account
    assert account
    reservation = outcome.reservation
    assert reservation
    kept = format_quota(account.resource, reservation.quota.get(account, 0))
    return PendingReason(
        f"{_holds(state, account, account.planned)}, and {kept} are reserved for "
        f"{reservation.job.name}, which is ahead of it",
        (f"Give it a higher priority than {reservation.job.name}.",),
    )


def _nodes_reserved(state: ClusterState, _: Workload, outcome: Outcome) -> PendingReason:
    reservation = outcome.reservation
    assert reservation
    name = reservation.job.name
    if reservation.devices:
        return PendingReason(f"the free nodes are reserved for {name}, which is being moved")
    reason = f"the free nodes are reserved for {name}, which is ahead of it"
    if not state.now < reservation.start_ns < NEVER:
        return PendingReason(reason, (f"Give it a higher priority than {name}.",))
    left = roughly(reservation.start_ns - state.now)
    remedy = f"Set max_duration to less than {left}, and it may run first."
    return PendingReason(f"{reason} and starts in {left}", (remedy,))


def _no_room(state: ClusterState, workload: Workload, outcome: Outcome) -> PendingReason | None:
    if never := _unschedulable(state, workload, outcome):
        return never
    if not workload.is_service and workload.job.exclusive:
        nodes = counted(workload.spec.nodes.min, "node")
        return PendingReason(
            f"it is exclusive, and needs {nodes} with no other work", (_wait(state),)
        )
    shape, members, within = workload.shape, workload.spec.nodes.min, workload.spec.within
    until_ns = needed_until_ns(state, workload)
    groups = Counter({g: n for g, n in _groups(state, workload).items() if g.expires_ns > until_ns})
    groups -= state.node_groups.among(
        barred_nodes(state, workload), selector_of(state, workload), within
    )
    if not groups:
        return PendingReason("the nodes that it could use are reserved", (_wait(state),))
    roomy = Counter({g: n for g, n in groups.items() if fits(g.free, g.hardware, shape)})
    if (found := roomy.total()) >= members:
        if not within or (widest := _widest_domain(roomy)) >= members:
            return PendingReason(
                "its queue's quota does not cover the GPUs that are free", (_wait(state),)
            )
        nodes = counted(members, "node")
        reason = f"it needs {nodes} in one {within}; the best has room on {widest}"
        return PendingReason(
            reason, (_wait(state), f'Write "prefer_within: {within}" in place of within.')
        )
    if members > 1:
        reason = f"it needs {members} nodes with {_needs(shape)} free, and there "
        reason += {0: "is none", 1: "is 1"}.get(found, f"are {found}")
        smaller = found and not workload.is_service
        elastic = [f'Write "nodes: {found}..{members}" to start smaller.'] if smaller else []
        return PendingReason(reason, (_wait(state), *elastic))
    usable = {group: len(usable_devices(group.free, group.hardware, shape)) for group in groups}
    if (most := max(usable.values())) >= shape.gpus:
        return _host_is_full(shape, [group for group in groups if usable[group] >= shape.gpus])
    total = sum(usable[group] * nodes for group, nodes in groups.items())
    reason = f"it needs {_gpus(shape)} on one node; "
    if total > most:
        reason += f"{total} are free, but at most {most} on one node"
    else:
        reason += f"{total} {'is' if total == 1 else 'are'} free" if total else "none is free"
    fewer = [f'Ask for "gpu: {most}", which is free now.'] if most else []
    return PendingReason(reason, (_wait(state), *fewer))


def _wait(state: ClusterState) -> str:
    advice = "Wait for running work to end, or give it a higher priority than that work."
    limit = " No priority takes what another queue holds within its guarantee."
    return advice + limit if state.queues.have_guarantees else advice


def _host_is_full(shape: Shape, groups: list[NodeGroup]) -> PendingReason:
    where = "a node with its GPUs free" if shape.gpus else "a node"
    amounts: list[tuple[str, int, int, Callable[[int], object]]] = [
        ("cpu", shape.cpu_milli, max(group.free.cpu_milli for group in groups), format_milli),
        ("memory", shape.memory_mib, max(group.free.memory_mib for group in groups), format_size),
    ]
    for name, count in shape.resources:
        amounts.append((name, count, max(dict(g.free.resources).get(name, 0) for g in groups), str))
    for name, wanted, most, shown in amounts:
        if wanted > max(most, 0):
            reason = f"it needs {name} {shown(wanted)}; the most left on {where} is "
            remedy = f"Ask for less {name}, or wait for running work to end."
            return PendingReason(f"{reason}{shown(max(most, 0))}", (remedy,))
    if SMALL_JOBS in dict(named_resources(shape)) and not any(
        dict(group.free.resources)[SMALL_JOBS] > 0 for group in groups
    ):
        return PendingReason(
            "it books next to nothing, and its nodes run as many such jobs as they may",
            ("Wait for running work to end.", 'Book a part of a core, as in "cpu: 0.25".'),
        )
    return PendingReason(
        f"no one node has {_needs(shape)} free", ("Wait for running work to end.",)
    )


def _groups(state: ClusterState, workload: Workload) -> Counter[NodeGroup]:
    return state.node_groups.matching(selector_of(state, workload), workload.spec.within)


def _widest_domain(groups: Counter[NodeGroup]) -> int:
    nodes = Counter[str | None]()
    for group, count in groups.items():
        nodes[group.domain] += count
    return max((count for domain, count in nodes.items() if domain is not None), default=0)


def _holds(state: ClusterState, account: QuotaAccount, held: int) -> str:
    amount, limit = (format_quota(account.resource, each) for each in (held, account.limit))
    unit = unit_of(state, account.resource)
    return f"queue {account.queue} holds {amount} of its limit of {limit} {unit}"


def _needed(state: ClusterState, workload: Workload, account: QuotaAccount) -> int:
    flavors = state.queues.flavors(workload.spec.queue, workload.shape)
    amounts = (dict(flavor.charge.debits).get(account, 0) for flavor in flavors)
    return max(amounts) * workload.spec.nodes.min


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


_WORDS: dict[Cause, Callable[[ClusterState, Workload, Outcome], PendingReason | None]] = {
    Cause.ADMISSION_HOLD: _admission_hold,
    Cause.UNSCHEDULABLE: _unschedulable,
    Cause.QUOTA: _quota,
    Cause.CANNOT_BORROW: _cannot_borrow,
    Cause.QUOTA_RESERVED: _quota_reserved,
    Cause.NO_ROOM: _no_room,
    Cause.DATA: _no_room,
    Cause.NODES_RESERVED: _nodes_reserved,
}
