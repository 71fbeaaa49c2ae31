"""The one search for victims: which nodes to open, and who leaves them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from tidelane.core.lifecycle.transitions import Placement, gang_of
from tidelane.core.placement.devices import placement_on
from tidelane.core.placement.domains import by_domain
from tidelane.core.placement.search import feasible_nodes, needed_until_ns, selector_of, suits
from tidelane.core.preemption.cost import Price, Victim, cheapest, displace, price
from tidelane.core.preemption.for_quota import may_shed, shed
from tidelane.core.preemption.policy import PreemptionPolicy
from tidelane.core.quota.limits import gpu_milli, headroom_for, is_short_of_quota
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import Free, accepts, fits, host_fits
from tidelane.model.records import Allocation
from tidelane.model.states import LEAVING

# The search is bounded by counted work, so that it costs the same in any size of fleet.
PLANS_COMPARED = 8
MAX_NODES_TRIED = 128
DOMAINS_COMPARED = 6


class Plan(NamedTuple):
    price: Price
    victims: list[Victim]
    free: Free
    """What will be free on the node once they have left."""


class Outcome(NamedTuple):
    placements: list[Placement]
    victims: list[Victim]
    unbeatable: bool
    """Nobody leaves to make room, only to make quota, if at all."""


def make_room(rights: PreemptionPolicy, count: int, excluded: Collection[str]) -> Outcome | None:
    """Displace until `count` seats will be free. If that cannot be done, nothing changes."""
    state, workload = rights.state, rights.claimant
    if not (state.in_transit or rights.might_displace_anyone()):
        return None
    # Those who leave to make quota may make the room as well, or the other way round.
    orders = [False]
    if is_short_of_quota(state, workload, count):
        if not may_shed(rights):
            return None
        orders = [True, False]
    labels: list[str | None] = [None]
    if not workload.is_service:
        job = workload.job
        labels = [job.prefer_within, job.within] if job.prefer_within else [job.within]
    for label in labels:
        attempts = [
            partial(_attempt, rights, infos, count, excluded, shed_first)
            for infos in _choices(rights, label, count, excluded)
            for shed_first in orders
        ]
        if outcome := _cheapest_of(rights, attempts):
            return outcome
    return None


def plan_on(
    rights: PreemptionPolicy,
    info: NodeInfo,
    enough: Callable[[Free], bool],
    among: Iterable[Allocation],
) -> Plan | None:
    """The cheapest victims that make `enough` true of the node."""
    if enough(info.planned):
        return Plan(price(()), [], info.planned)
    yielding = [a for a in among if a.stage not in LEAVING and rights.over(a)]
    found = cheapest(info, yielding, rights.ladder, enough, rights.overreaches)
    return found and Plan(price(found[0]), *found)


def displace_for(rights: PreemptionPolicy, victims: Sequence[Victim]) -> None:
    state = rights.state
    for victim in victims:
        displace(state, victim, rights.claimant, state.now + rights.within_ns)


def _cheapest_of(
    rights: PreemptionPolicy, attempts: Sequence[Callable[[], Outcome | None]]
) -> Outcome | None:
    state, mark = rights.state, rights.state.mark()
    if len(attempts) > 1:
        priced = []
        for number, attempt in enumerate(attempts):
            if outcome := attempt():
                if outcome.unbeatable:
                    return outcome
                priced.append((price(outcome.victims), number))
            state.roll_back(mark)
        attempts = [attempts[min(priced)[1]]] if priced else []
    outcome = attempts[0]() if attempts else None
    if outcome is None:
        state.roll_back(mark)
    return outcome


def _choices(
    rights: PreemptionPolicy, label: str | None, count: int, excluded: Collection[str]
) -> list[list[NodeInfo] | None]:
    """The sets of nodes to choose among: the likeliest domains, or None for the whole fleet."""
    if label is None:
        return [None]
    infos = [(info, place) for place, info in enumerate(_candidates(rights, excluded, 4096))]
    within = None if rights.claimant.is_service else rights.claimant.job.within
    groups = by_domain(infos, within) if within and within != label else [infos]
    domains = [d for group in groups for d in by_domain(group, label) if len(d) >= count]
    domains.sort(key=lambda domain: sum(place for _, place in domain[:count]))
    return [[info for info, _ in domain] for domain in domains[:DOMAINS_COMPARED]]


def _candidates(
    rights: PreemptionPolicy, excluded: Collection[str], most_free: int
) -> Iterator[NodeInfo]:
    """Nodes with room, then those that are being left, then those that could be."""
    state, workload = rights.state, rights.claimant
    selector, until_ns = selector_of(state, workload), needed_until_ns(state, workload)
    free = [info for info, _, _ in islice(feasible_nodes(state, workload, excluded), most_free)]
    leaving = [
        info
        for info in state.in_transit.values()
        if fits(info.planned, info.node.hardware, workload.shape) and suits(state, info, workload)
    ]
    held: Iterable[NodeInfo] = ()
    if rights.might_displace_anyone():
        held = state.victim_index.prospects(workload.shape, selector, rights.over_party)
    seen = set(excluded)
    for info in chain(free, leaving, held):
        if info.node.id not in seen and until_ns < info.node.expires_ns:
            seen.add(info.node.id)
            yield info


def _attempt(
    rights: PreemptionPolicy,
    infos: list[NodeInfo] | None,
    count: int,
    excluded: Collection[str],
    shed_first: bool,
) -> Outcome | None:
    state, workload = rights.state, rights.claimant
    victims: list[Victim] = []
    if shed_first:
        models = [m for m in +state.capacity.gpus if accepts(workload.shape.models, m)]
        ways = (shed(rights, model, gpu_milli(workload, count)) for model in models)
        victims += next((way for way in ways if way), [])
    for_quota = len(victims)
    plans = _plans(rights, infos or _candidates(rights, excluded, count), count)
    allowed = infos and {info.node.id for info in infos}
    placements: list[Placement] = []
    while len(placements) < count <= len(placements) + len(plans):
        name = min(plans, key=lambda name: plans[name].price)
        plan: Plan | None = plans.pop(name)
        info = state.node_infos[name]
        # The victims so far may have been all that their queue had borrowed.
        if (plan := _plan(rights, info) if victims and placements else plan) is None:
            continue
        also_left = [m.node for victim in plan.victims for m in gang_of(state, victim.allocation)]
        displace_for(rights, plan.victims)
        victims += plan.victims
        placements.append(placement_on(info, plan.free, workload.shape))
        for other in dict.fromkeys(also_left) if len(placements) < count else ():
            taken = other in excluded or any(placement.node == other for placement in placements)
            if not taken and (not allowed or other in allowed):
                info = state.node_infos[other]
                if suits(state, info, workload) and (again := _plan(rights, info)):
                    plans[other] = again
    if len(placements) < count or (over_quota := settle_quota(rights, placements)) is None:
        return None
    return Outcome(placements, victims + over_quota, len(victims) == for_quota and not over_quota)


def _plans(rights: PreemptionPolicy, infos: Iterable[NodeInfo], count: int) -> dict[str, Plan]:
    state, workload = rights.state, rights.claimant
    headroom = headroom_for(state, workload, planned=True)
    if headroom and not is_short_of_quota(state, workload, count):
        milli = gpu_milli(workload, 1)
        infos = (info for info in infos if headroom.has(info.model, milli))
    plans: dict[str, Plan] = {}
    gratis = 0
    for info in islice(infos, MAX_NODES_TRIED + 2 * count):
        if plan := _plan(rights, info):
            plans[info.node.id] = plan
            gratis += not plan.victims
            if gratis == count or len(plans) == count + PLANS_COMPARED:
                break
    return plans


def _plan(rights: PreemptionPolicy, info: NodeInfo) -> Plan | None:
    shape, hardware = rights.claimant.shape, info.node.hardware
    among: Iterable[Allocation] = info.allocations.values()
    if host_fits(info.planned, shape):
        among = [allocation for allocation in among if allocation.devices]
    return plan_on(rights, info, lambda free: fits(free, hardware, shape), among)


def settle_quota(rights: PreemptionPolicy, placements: Sequence[Placement]) -> list[Victim] | None:
    """The further victims that bring the seats within the queue's limits, if any can."""
    headroom = headroom_for(rights.state, rights.claimant, planned=True)
    if headroom is None:
        return []
    shape, victims = rights.claimant.shape, list[Victim]()
    by_model: dict[str, int] = {}
    for placement in placements:
        for index in placement.devices:
            device = rights.state.nodes[placement.node].hardware.devices[index]
            milli = shape.share_of(device.memory_mib)[0]
            by_model[device.model] = by_model.get(device.model, 0) + milli
    for model, milli in by_model.items():
        victims += shed(rights, model, milli, headroom) or []
        if not headroom.take(model, milli):
            return None
    return victims
