"""Queues against their guarantees and limits."""

from collections import Counter

from tidelane.core.quota.fair_share import share_of
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.units import NEVER, WHOLE_GPU
from tidelane.model.views import QueueView, QuotaView


def queue_views(state: ClusterState) -> list[QueueView]:
    """Parents come before their children, and count what those hold and wait for."""
    queues, waiting = state.queues, Counter[str]()
    for request, line in state.pending.lines.items():
        waiting.update({queue.name: len(line) for queue in queues[request.queue].path})
    views = []
    for queue in sorted(queues.all(), key=lambda queue: [each.name for each in queue.path]):
        quotas = [
            QuotaView(
                account.model,
                account.now / WHOLE_GPU,
                account.guarantee / WHOLE_GPU,
                None if account.limit == NEVER else account.limit / WHOLE_GPU,
            )
            for account in queue.accounts
        ]
        views.append(
            QueueView(
                name=queue.name,
                parent=queue.spec.parent,
                weight=queue.spec.weight,
                used=quotas[0].used,
                guarantee=sum(quota.guarantee for quota in quotas),
                limit=quotas[0].limit,
                by_model=quotas[1:],
                waiting=waiting[queue.name],
                fair_share=round(share_of(state, queue), 4),
            )
        )
    return views
