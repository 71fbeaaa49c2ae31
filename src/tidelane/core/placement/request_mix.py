"""The mix of requests so far, and a model of waste that is renewed when the mix has moved."""

from collections import Counter

from tidelane.core.placement.waste import RequestSize, Waste
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Workload
from tidelane.model.shape import Shape

MEMORY = 16_384
"""Counts are halved on reaching this, so that old habits fade."""
KINDS_OF_REQUEST = 512
MAX_BETWEEN_LOOKS = 1024
DRIFT = 0.04
"""A new model voids every price that is known, so it waits until this much of the mix differs."""


class RequestMix:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._shapes = Counter(w.shape for w in state.workloads.values() if w.shape.gpus)
        self._until_look = 0
        self._learned: dict[RequestSize, float] = {}
        self._node_changes = -1
        self._models: Counter[str] = Counter()
        self._waste = Waste({}, {})
        state.watch(Workload, self._count)

    def waste(self) -> Waste:
        if self._until_look <= 0 or self._node_changes != self._state.node_changes:
            self._look()
        return self._waste

    def _count(self, before: Workload | None, after: Workload | None) -> None:
        if before is None:
            if after and after.shape.gpus:
                self._shapes[after.shape] += 1
                self._until_look -= 1
        elif after is None and before.finished_ns is None:
            self._shapes[before.shape] -= 1  # A refused request or a dry run was rolled back.

    def _look(self) -> None:
        if self._shapes.total() > MEMORY:
            self._shapes = +Counter[Shape]({shape: n // 2 for shape, n in self._shapes.items()})
        asks: Counter[RequestSize] = Counter()
        for shape, count in (+self._shapes).most_common(KINDS_OF_REQUEST):
            asks[RequestSize.of(shape)] += count
        total = asks.total()
        self._until_look = min(total // 2 + 1, MAX_BETWEEN_LOOKS)
        mix = {ask: count / total for ask, count in asks.items()}
        drift = sum(max(part - self._learned.get(ask, 0), 0) for ask, part in mix.items())
        known = set(self._models)
        if self._node_changes != self._state.node_changes:
            self._node_changes = self._state.node_changes
            self._models = +self._state.capacity.gpus
        if drift > DRIFT or known != set(self._models):
            self._learned, self._waste = mix, Waste(asks, self._models)
