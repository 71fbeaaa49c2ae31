"""How many replicas to provision nodes for, given that a node takes minutes to join."""

from collections import defaultdict, deque
from collections.abc import Mapping
from math import ceil

from tidelane.core.services.targets import Target, highest
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Workload
from tidelane.model.units import MINUTE

REMEMBERED_LEADS = 3
SAMPLE_NS = MINUTE // 4


class Growth:
    """The forecast's ceiling has to hold until its next renewal, so it lies well above what the
    next few minutes bring. It is followed only as far as recent growth bears it out, or as far as
    a rise is nearly certain or scheduled.
    """

    def __init__(self, state: ClusterState, targets: Mapping[str, Target]) -> None:
        self._state, self._targets = state, targets
        self._seen: dict[str, deque[tuple[int, int]]] = defaultdict(deque)

    def replicas(self, service: Workload, lead_ns: int) -> int:
        now_ns, target = self._state.now, self._targets[service.id]
        ceiling = target.ahead(now_ns, service.service, lead_ns)
        lead_ns += target.index.start_ns
        certain = highest(target.forecast.floors + target.forecast.booked, now_ns, lead_ns)
        growth = self._steepest(service.id, target.awake, lead_ns)
        return min(ceiling, max(target.awake + growth, ceil(certain)))

    def forget_ended(self) -> None:
        for id_ in [id_ for id_ in self._seen if id_ not in self._state.services]:
            del self._seen[id_]

    def _steepest(self, service: str, awake: int, lead_ns: int) -> int:
        """The most that its target has lately grown within one lead time."""
        seen, now = self._seen[service], self._state.now
        if not seen or now >= seen[-1][0] + SAMPLE_NS:
            seen.append((now, awake))
        while len(seen) > 1 and seen[0][0] < now - REMEMBERED_LEADS * lead_ns:
            seen.popleft()
        lows, steepest = deque[tuple[int, int]](), 0
        for at_ns, count in seen:
            while lows and lows[0][0] < at_ns - lead_ns:
                lows.popleft()
            while lows and lows[-1][1] >= count:
                lows.pop()
            lows.append((at_ns, count))
            steepest = max(steepest, count - lows[0][1])
        return steepest
