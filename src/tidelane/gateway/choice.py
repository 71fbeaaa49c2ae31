"""Which of the replicas with a free slot takes a request."""

from collections import defaultdict

from tidelane.gateway.affinity import AffinityTable, Conversation
from tidelane.gateway.attempt import Backend

AFFINITY_SLACK = 2
"""How many more requests than the idlest replica a conversation's own may have at its start."""
MAX_LOAD_FACTOR = 1.25
"""How far above the mean load a conversation follows its replica, on GPUs that no job wants."""
MAX_WEIGHT_EXCESS = 10
"""By how many requests returning conversations may take a revision past its weight."""


class RoutingPolicy:
    def __init__(self) -> None:
        self._conversations = AffinityTable()
        self._credit: dict[int, float] = defaultdict(float)
        """By revision: the requests that its weight has earned it, less those that it got."""

    def choose(
        self,
        free: list[Backend],
        fill_to: int,
        weights: dict[int, int],
        conversation: Conversation | None,
    ) -> Backend:
        """`free` is in the order in which to pack. Above `fill_to`, latency suffers."""
        # Requests made from one template look like one conversation, so affinity has bounds.
        holder = self._holder_of(conversation, free, fill_to) if conversation else None
        if weights:
            free = self._split(free, weights, holder)
        chosen = holder if holder and holder in free else _place(free, fill_to, conversation)
        if conversation:
            self._conversations.remember(conversation, chosen.endpoint.allocation)
        return chosen

    def _holder_of(
        self, conversation: Conversation, free: list[Backend], fill_to: int
    ) -> Backend | None:
        allocation = self._conversations.get(conversation)
        for backend in free if allocation else ():
            if backend.endpoint.allocation == allocation and len(backend.attempts) < fill_to:
                return None if _is_hot_spot(backend, free) else backend
        return None

    def _split(
        self, free: list[Backend], weights: dict[int, int], holder: Backend | None
    ) -> list[Backend]:
        """Smooth weighted round robin over the revisions that have a free slot."""
        revisions = dict.fromkeys(each.endpoint.revision for each in free)
        shares = {revision: weights[revision] for revision in revisions if weights.get(revision)}
        if not (total := sum(shares.values())):
            return free
        for revision, share in shares.items():
            self._credit[revision] += share / total
        revision = max(shares, key=self._credit.__getitem__)
        if holder and (own := holder.endpoint.revision) in shares:
            revision = own if self._credit[own] > -MAX_WEIGHT_EXCESS else revision
        self._credit[revision] -= 1
        return [each for each in free if each.endpoint.revision == revision]


def _is_hot_spot(backend: Backend, free: list[Backend]) -> bool:
    if backend.endpoint.shared:
        return False
    loads = [len(each.attempts) for each in free if not each.endpoint.shared]
    return len(backend.attempts) > MAX_LOAD_FACTOR * sum(loads) / len(loads) + AFFINITY_SLACK


def _place(free: list[Backend], fill_to: int, conversation: Conversation | None) -> Backend:
    """Spread over GPUs that no job wants. Pack on the others, since one request pauses a job."""
    below = [each for each in free if len(each.attempts) < fill_to]
    alone = [each for each in below if not each.endpoint.shared]
    if below and not alone:
        return below[0]
    idlest = min(alone or free, key=lambda each: len(each.attempts))
    if conversation and len(alone) > 1:
        near = (b for b in alone if len(b.attempts) <= len(idlest.attempts) + AFFINITY_SLACK)
        return max(near, key=lambda each: conversation.rank(each.endpoint.allocation))
    return idlest
