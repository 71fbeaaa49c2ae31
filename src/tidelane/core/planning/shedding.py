"""Making room under a queue's limit, from the queue's own lower work."""

from itertools import islice

from tidelane.core.planning.holdings import Holdings, Party
from tidelane.core.planning.rights import Rights
from tidelane.core.planning.victims import Victim, displace
from tidelane.core.quota.allowance import Allowance, allowance_for
from tidelane.core.quota.queues import Account, gpus_of
from tidelane.model.records import Allocation
from tidelane.model.states import LEAVING, TERMS

NODES_COMPARED = 6


def may_shed(rights: Rights) -> bool:
    if not rights.might_displace_anyone():
        return False
    limited = {queue.name for queue in rights.queue.path if queue.spec.limit}
    limited.add(rights.queue.name)
    parties = rights.state.part(Holdings).parties()
    return any(rights.over_party(p) and _counts_in(rights, p, limited) for p in parties)


def shed(
    rights: Rights, model: str, milli: int, allowance: Allowance | None = None
) -> list[Victim] | None:
    """Displace until so much more is within every limit. Nothing changes unless that works."""
    state, victims = rights.state, list[Victim]()
    allowance = allowance or allowance_for(state, rights.claimant, planned=True)
    mark, options = state.mark(), list[Victim]()
    while allowance and (account := allowance.binding(model, milli)):
        excess = allowance.held(account) + milli - account.limit
        options = [v for v in options if _frees(rights, v.allocation, account)]
        if not (options := options or _options(rights, account)):
            state.roll_back(mark)
            return None
        victim = min(options, key=lambda v: (v.rank, v.cost_ns / min(v.milli, excess)))
        displace(state, victim, rights.claimant.name, state.now + rights.within_ns)
        victims.append(victim)
    return victims


def _options(rights: Rights, account: Account) -> list[Victim]:
    rooms = rights.state.part(Holdings).rooms_of(
        lambda party: rights.over_party(party) and _counts_in(rights, party, {account.queue})
    )
    return [
        rights.ladder(allocation)[0]
        for room in islice((room for room in rooms if account.covers(room.model)), NODES_COMPARED)
        for allocation in room.allocations.values()
        if _frees(rights, allocation, account)
    ]


def _frees(rights: Rights, allocation: Allocation, account: Account) -> bool:
    """Whether it may be displaced, as it stands, and that would count in the account."""
    state = rights.state
    if state.allocations.get(allocation.id) is not allocation or allocation.stage in LEAVING:
        return False
    if not (TERMS[allocation.stage].planned.compute and allocation.devices):
        return False
    queue = rights.queues[state.workloads[allocation.workload].spec.queue]
    charged = queue.charged_for(gpus_of(state, allocation)[0])
    return account in charged and rights.over(allocation) > 0


def _counts_in(rights: Rights, party: Party, queues: set[str]) -> bool:
    return any(queue.name in queues for queue in rights.queues[party.queue].path)
