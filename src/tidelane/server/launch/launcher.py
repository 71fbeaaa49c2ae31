"""Each allocation's launch, built once and kept for as long as the allocation lasts."""

from collections.abc import Callable, Sequence

from tidelane.core.queries import ClusterState
from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.model.protocol import Launch
from tidelane.model.records import Allocation
from tidelane.server.cluster import Cluster
from tidelane.server.launch.environment import launch_of

LaunchStep = Callable[[ClusterState, Allocation, Launch], Launch]
"""Adds to a launch what the journal does not hold, such as secrets."""


class Launcher:
    def __init__(self, cluster: Cluster, steps: Sequence[LaunchStep]) -> None:
        self._cluster, self._steps = cluster, steps
        self._launches: dict[str, Launch] = {}

    def launch(self, allocation: Allocation) -> Launch:
        if allocation.id not in self._launches:
            state = self._cluster.state
            launch = launch_of(state, allocation)
            for step in self._steps:
                launch = step(state, allocation, launch)
            self._launches[allocation.id] = launch
        return self._launches[allocation.id]

    def committed(self, _: list[Event], decision: Decision) -> None:
        for change in decision.changes:
            if change.after is None and isinstance(change.before, Allocation):
                self._launches.pop(change.before.id, None)
