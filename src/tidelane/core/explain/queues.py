"""Queues against their guarantees and limits."""

from collections import Counter

from tidelane.core.quota.fair_share import guaranteed_gpus, share_of
from tidelane.core.quota.limits import admission_hold_on
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.queues import Queue, QuotaAccount
from tidelane.model.units import NEVER, WHOLE_GPU
from tidelane.model.views import QueueView, QuotaView, ResourceQuotaView


def queue_views(state: ClusterState) -> list[QueueView]:
    """Parents come before their children, and count what those hold and wait for."""
    waiting, held, holds = Counter[str](), Counter[str](), dict[str, str]()
    for key, alike in state.pending.classes.items():
        jobs = {queue.name: len(alike.jobs) for queue in state.queues[key.queue].path}
        waiting.update(jobs)
        if hold := admission_hold_on(state, alike.head):
            held.update(jobs)
            holds |= dict.fromkeys(jobs, hold.reason)
    queues = sorted(state.queues.all(), key=lambda queue: [each.name for each in queue.path])
    return [_view(state, q, waiting[q.name], held[q.name], holds.get(q.name, "")) for q in queues]


def _view(state: ClusterState, queue: Queue, waiting: int, held: int, held_by: str) -> QueueView:
    counts_gpus = state.capacity.counts_gpus
    total, *by_model = (
        QuotaView(a.resource, *_amounts(a)) for a in queue.accounts if counts_gpus(a.resource)
    )
    return QueueView(
        name=queue.name,
        parent=queue.spec.parent,
        weight=queue.spec.weight,
        used=total.used,
        guarantee=guaranteed_gpus(state, queue) / WHOLE_GPU,
        limit=total.limit,
        by_model=by_model,
        waiting=waiting,
        held=held,
        held_by=held_by,
        fair_share=round(share_of(state, queue), 4),
        by_resource=[
            ResourceQuotaView(account.resource.lower(), *_amounts(account))
            for account in queue.accounts
            if not counts_gpus(account.resource) and (account.guarantee or account.limit != NEVER)
        ],
    )


def _amounts(account: QuotaAccount) -> tuple[float, float, float | None]:
    limit = None if account.limit == NEVER else account.limit / 1000
    return account.now / 1000, account.guarantee / 1000, limit
