"""Making room under a queue's limit, from the queue's own lower work."""

from itertools import islice

from tidelane.core.preemption.cost import Victim, displace
from tidelane.core.preemption.policy import PreemptionPolicy
from tidelane.core.preemption.victim_index import VictimClass
from tidelane.core.quota.limits import Headroom, headroom_for
from tidelane.core.state.queues import QuotaAccount, gpus_of
from tidelane.model.records import Allocation
from tidelane.model.states import LEAVING, STAGE_RESOURCES

NODES_COMPARED = 6


def may_shed(rights: PreemptionPolicy) -> bool:
    if not rights.might_displace_anyone():
        return False
    limited = {queue.name for queue in rights.queue.path if queue.spec.limit}
    limited.add(rights.queue.name)
    parties = rights.state.victim_index.parties()
    return any(rights.over_party(p) and _counts_in(rights, p, limited) for p in parties)


def shed(
    rights: PreemptionPolicy, model: str, milli: int, headroom: Headroom | None = None
) -> list[Victim] | None:
    """Displace until so much more is within every limit. Nothing changes unless that works."""
    state, victims = rights.state, list[Victim]()
    headroom = headroom or headroom_for(state, rights.claimant, planned=True)
    mark, options = state.mark(), list[Victim]()
    while headroom and (account := headroom.binding(model, milli)):
        excess = headroom.held(account) + milli - account.limit
        options = [v for v in options if _frees(rights, v.allocation, account)]
        if not (options := options or _options(rights, account)):
            state.roll_back(mark)
            return None
        victim = min(options, key=lambda v: (v.rank, v.cost_ns / min(v.milli, excess)))
        displace(state, victim, rights.claimant, state.now + rights.within_ns)
        victims.append(victim)
    return victims


def _options(rights: PreemptionPolicy, account: QuotaAccount) -> list[Victim]:
    infos = rights.state.victim_index.rooms_of(
        lambda party: rights.over_party(party) and _counts_in(rights, party, {account.queue})
    )
    return [
        rights.ladder(allocation)[0]
        for info in islice((info for info in infos if account.covers(info.model)), NODES_COMPARED)
        for allocation in info.allocations.values()
        if _frees(rights, allocation, account)
    ]


def _frees(rights: PreemptionPolicy, allocation: Allocation, account: QuotaAccount) -> bool:
    """Whether it may be displaced, as it stands, and that would count in the account."""
    state = rights.state
    if state.allocations.get(allocation.id) is not allocation or allocation.stage in LEAVING:
        return False
    if not (STAGE_RESOURCES[allocation.stage].planned.compute and allocation.devices):
        return False
    queue = rights.queues[state.workloads[allocation.workload].spec.queue]
    charged = queue.charged_for(gpus_of(state, allocation)[0])
    return account in charged and rights.over(allocation) > 0


def _counts_in(rights: PreemptionPolicy, party: VictimClass, queues: set[str]) -> bool:
    return any(queue.name in queues for queue in rights.queues[party.queue].path)
