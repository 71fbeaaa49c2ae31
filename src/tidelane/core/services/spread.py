"""Keeping replicas, awake and asleep, at each site, so that losing one loses no service."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush

from tidelane.core.services.replica_index import ReplicaIndex
from tidelane.core.services.targets import Target
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import Placement
from tidelane.model.records import Node, Workload
from tidelane.model.states import Stage


class Spread:
    """A domain is the open nodes with one value of a service's `spread` label."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._by_label: dict[str, dict[str, set[str]]] = {}
        state.watch(Node, lambda *_: self._by_label.clear())

    def bare_domains(self, service: Workload, target: Target) -> list[set[str]]:
        """The nodes of each domain that has no replica awake, while another has one to spare."""
        if len(domains := self._domains(service)) < 2:
            return []
        # Counted as in `one_in_each_domain`, or a replica would start here only to rest there.
        served = {self._domain_of(node, service) for node in target.index.awake.on}
        bare = [nodes for domain, nodes in domains.items() if domain not in served]
        return bare if len(served) < target.awake else []

    def one_in_each_domain(self, service: Workload, target: Target) -> set[str]:
        """The replicas that are not to be rested. Those that are ready come first."""
        if len(self._domains(service)) < 2:
            return set()
        firsts: dict[str, str] = {}
        awake = target.index.awake.all()
        for replica in sorted(awake, key=lambda r: (r.stage is not Stage.RUNNING, r.rank)):
            firsts.setdefault(self._domain_of(replica.node, service), replica.id)
        return set(list(firsts.values())[: target.awake])

    def evenly(
        self, service: Workload, index: ReplicaIndex, options: Sequence[list[Placement]]
    ) -> Iterator[list[Placement]]:
        """These options, best first, but always from the domain with the fewest replicas."""
        if len(self._domains(service)) < 2:
            yield from options
            return
        counts = Counter(
            self._domain_of(replica.node, service)
            for replicas in (index.awake, index.going_to_sleep, index.asleep)
            for replica in replicas.all()
        )
        places: dict[str, deque[int]] = {}
        for place, option in enumerate(options):
            places.setdefault(self._domain_of(option[0].node, service), deque()).append(place)
        turns = [(counts[domain], left.popleft(), domain) for domain, left in places.items()]
        heapify(turns)
        while turns:
            (count, place, domain), size = heappop(turns), index.size
            yield options[place]
            if places[domain]:
                heappush(turns, (count + index.size - size, places[domain].popleft(), domain))

    def _domains(self, service: Workload) -> dict[str, set[str]]:
        if (label := service.service.spread) not in self._by_label:
            domains = self._by_label[label] = {}
            for name, info in sorted(self._state.node_infos.items()):
                if info.open and label in info.labels:
                    domains.setdefault(info.labels[label], set()).add(name)
        return self._by_label[label]

    def _domain_of(self, node: str, service: Workload) -> str:
        """Nodes without the label count as one more domain, though none is started for its sake."""
        return self._state.node_infos[node].labels.get(service.service.spread, "")
