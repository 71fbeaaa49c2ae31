"""How many replicas a service should have awake, and how many in all."""

from collections import deque
from math import ceil

from tidelane.core.preemption.claim import USUAL, Claim, Grounds
from tidelane.core.services.replica_index import ReplicaIndex
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.forecasts import SAMPLE_NS, Forecast, Window
from tidelane.model.hosting import is_adopted
from tidelane.model.records import Workload
from tidelane.model.specs.workloads import ServiceSpec
from tidelane.model.units import MINUTE, NEVER

MAX_REST_NS = 5 * MINUTE
"""How long after its last request a service that may scale to zero keeps a margin."""
LINGER_NS = 60 * MINUTE
"""How long a replica that is not needed stays awake on a card that others keep from jobs anyway."""


class _Hold:
    """The highest of the counts that were given within some time."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._fading: deque[tuple[int, int]] = deque()
        """Earlier counts, highest first, and when each was last given."""
        self._for_ns = 0

    @property
    def falls_ns(self) -> int:
        return self._fading[0][1] + self._for_ns if self._fading else NEVER

    def highest(self, now: int, count: int, for_ns: int) -> int:
        fading, self._for_ns = self._fading, for_ns
        if count < self._count:
            fading.append((self._count, now))
        self._count = count
        while fading and fading[-1][0] <= count:
            fading.pop()
        while fading and fading[0][1] + for_ns <= now:
            fading.popleft()
        return fading[0][0] if fading else count


class Target:
    """Up at once; down only when a replica has not been needed for its idle time-out."""

    def __init__(self, service: str, index: ReplicaIndex) -> None:
        self.index = index
        self.forecast = Forecast(service)
        self.awake = 0
        self.in_use = 0
        """How many the requests in hand fill."""
        self.stable = 0
        """How many of those stay on the stable revision, during a canary step."""
        self.total = 0
        self.standby_limit = NEVER
        """The size at which a replica was last refused its sleep."""
        self.stocked_for = 0
        """The total that standby replicas were last started for, since the last forecast."""
        self.unmet = False
        """Whether it waits for room, and so has to look again when anything changes."""
        self.moves: dict[str, str] = {}
        """Replicas that are being moved, each with the one that is to take over from it."""
        self.due_ns = NEVER
        # After a restart the replicas that exist are the only memory of recent demand.
        self._needed = _Hold(index.awake.count + index.outgoing.count)
        self._lately = _Hold(0)
        self._busy_ns = -NEVER
        self._worst = index.size
        self._floors = (0.0, 0.0, 0.0, 0.0)
        self._floors_until_ns = 0

    @property
    def updated(self) -> int:
        """How many replicas of the current revision it should have awake."""
        return self.awake - self.stable

    def expect(self, forecast: Forecast) -> None:
        expired = forecast.worst < self.forecast.worst
        self._worst = max(_whole(forecast.worst), 0 if expired else self._worst)
        self.forecast, self._floors_until_ns, self.stocked_for = forecast, 0, 0

    def revise(self, now: int, spec: ServiceSpec, demand: float, rise: float) -> None:
        forecast, index, ceiling = self.forecast, self.index, spec.replicas.max
        if now >= self._floors_until_ns:
            self._find_floors(now)
        floor_by_wake, booked_by_wake, floor_by_start, booked_by_start = self._floors
        self.due_ns = self._floors_until_ns
        by_wake = forecast.wake.above(demand, rise, floor_by_wake)
        by_start = forecast.start.above(demand, rise, floor_by_start)
        if demand:
            self._busy_ns = NEVER
        elif not spec.replicas.min:
            self._busy_ns = min(self._busy_ns, now + MAX_REST_NS)
            if now < self._busy_ns:
                self.due_ns = min(self.due_ns, self._busy_ns)
            else:
                by_wake, by_start = floor_by_wake, floor_by_start
        if rise and (forecast.start.trend or forecast.wake.trend):
            self.due_ns = min(self.due_ns, now + SAMPLE_NS)

        needed = min(_whole(max(by_start, booked_by_start)), ceiling)
        if can_sleep(spec):
            if index.size > self.standby_limit:
                self.standby_limit = NEVER
            # Sleepers cost no GPU time, so they cover the worst on record and not a quantile.
            self._worst = max(self._worst, needed)
            self.total = min(self._worst, ceiling, self.standby_limit)
            if needed <= self.standby_limit:
                needed = min(_whole(max(by_wake, booked_by_wake)), ceiling)
        if is_adopted(spec):
            # Its demand is a share that its pool deals out, so a forecast of it means nothing.
            self.total = ceiling
            needed = min(_whole(demand), ceiling) if index.size else ceiling
        held = self._needed.highest(now, needed, spec.idle_timeout)
        self.due_ns = min(self.due_ns, self._needed.falls_ns)
        if (awake := min(max(held, spec.replicas.min), ceiling)) != self.awake:
            self._lately.highest(now, awake, LINGER_NS)
        self.awake, self.in_use = awake, min(_whole(demand), ceiling)
        self.total = max(self.total if can_sleep(spec) else 0, self.awake)

    def lingering(self, now: int) -> int:
        """How many may stay awake on shared cards. The last one does so for good."""
        return max(self._lately.highest(now, self.awake, LINGER_NS), 1)

    def give_way(self, now: int) -> None:
        """An idle replica has been taken, and is not to be brought back before it is needed."""
        self._needed, self._busy_ns, self.due_ns = _Hold(0), min(self._busy_ns, now), now

    def ahead(self, now: int, spec: ServiceSpec, lead_ns: int) -> int:
        """What to have room for, where getting room takes that long. 0 is the target as it is."""
        windows = self.forecast.ceilings + self.forecast.booked if lead_ns else ()
        expected = _whole(highest(windows, now, lead_ns + self.index.start_ns))
        return min(max(self.awake, expected), spec.replicas.max)

    def _find_floors(self, now: int) -> None:
        levels, until_ns = [], NEVER
        for lead_ns in (self.index.wake_ns + SAMPLE_NS, self.index.start_ns + SAMPLE_NS):
            for windows in (self.forecast.floors, self.forecast.booked):
                levels.append(highest(windows, now, lead_ns))
                edges = (ns for w in windows for ns in (w.from_ns - lead_ns, w.until_ns))
                until_ns = min([until_ns, *(ns for ns in edges if ns > now)])
        self._floors, self._floors_until_ns = (levels[0], levels[1], levels[2], levels[3]), until_ns


def claim_for_replica(service: Workload, index: ReplicaIndex) -> Claim:
    """Up to its minimum, a service may also take the extra replicas of its equals."""
    essential = index.awake.count < service.service.replicas.min
    grounds = USUAL | Grounds.EXTRAS if essential else USUAL
    return Claim(service, service.spec.nodes.min, grounds, essential=essential)


def can_sleep(spec: ServiceSpec) -> bool:
    return spec.offload != "none" and bool(spec.gpu or spec.gpu_memory)


def highest(windows: tuple[Window, ...], now: int, lead_ns: int) -> float:
    """The most replicas that any window asks for, from now until so much later."""
    return max((w.replicas for w in windows if w.from_ns - lead_ns <= now < w.until_ns), default=0)


def replicas_now(state: ClusterState, service: Workload) -> float:
    return state.demand.requests(service.id) / service.service.concurrency


def _whole(replicas: float) -> int:
    return ceil(replicas - 1e-6)
