"""Making room under a queue's limit, from the queue's own lower work."""

from itertools import islice

from tidelane.core.planning.holdings import Holdings, Party
from tidelane.core.planning.rights import Rights, gpu_milli
from tidelane.core.planning.victims import Victim, displace
from tidelane.core.quota.allowance import Allowance, allowance_for
from tidelane.core.quota.queues import Account, gpus_of
from tidelane.core.state.free import accepts
from tidelane.model.states import LEAVING, TERMS

NODES_COMPARED = 8


def is_short_of_quota(rights: Rights, members: int) -> bool:
    """Whether its queue has too little left of every model that it accepts."""
    state, workload = rights.state, rights.claimant
    allowance = allowance_for(state, workload, planned=True)
    if allowance is None or not workload.shape.gpus:
        return False
    models = (m for m, n in state.census.gpus.items() if n and accepts(workload.shape.models, m))
    milli = gpu_milli(workload, members) if workload.shape.milli else 1
    return not any(allowance.has(model, milli) for model in models)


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
    mark = state.mark()
    while allowance and (account := allowance.binding(model, milli)):
        excess = allowance.held(account) + milli - account.limit
        if not (options := _options(rights, account)):
            state.roll_back(mark)
            return None
        victim = min(options, key=lambda v: (v.rank, v.cost_ns / min(v.milli, excess)))
        displace(state, victim, rights.claimant.name, state.now + rights.within_ns)
        victims.append(victim)
    return victims


def _options(rights: Rights, account: Account) -> list[Victim]:
    state, options = rights.state, []
    rooms = state.part(Holdings).rooms_of(
        lambda party: rights.over_party(party) and _counts_in(rights, party, {account.queue})
    )
    for room in islice((room for room in rooms if account.covers(room.model)), NODES_COMPARED):
        for allocation in room.allocations.values():
            holds = TERMS[allocation.stage].planned.compute and allocation.stage not in LEAVING
            if holds and allocation.devices and rights.over(allocation):
                queue = rights.queues[state.workloads[allocation.workload].spec.queue]
                if account in queue.charged_for(gpus_of(state, allocation)[0]):
                    options.append(rights.ladder(allocation)[0])
    return options


def _counts_in(rights: Rights, party: Party, queues: set[str]) -> bool:
    return any(queue.name in queues for queue in rights.queues[party.queue].path)
