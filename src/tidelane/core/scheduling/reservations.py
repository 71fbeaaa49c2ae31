"""The jobs that stand first in line. Those that want different nodes each have a line."""

from tidelane.core.scheduling.backfill import PATIENCE_NS, Reservation, gives_way, reserve
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import accepts
from tidelane.model.records import Workload
from tidelane.model.shape import Shape
from tidelane.model.units import MINUTE, NEVER

MAX_FRONTS = 4
BLOCKED_CONSIDERED = 4
"""How many jobs at a front are asked in turn whether keeping nodes would help them."""
RETRY_NS = MINUTE


class Front:
    """Jobs that cannot start and want the same nodes, best first."""

    def __init__(self, state: ClusterState, number: int) -> None:
        self._state, self.number = state, number
        self.blocked: list[Workload] = []
        self.reservation: Reservation | None = None
        self._reserved_at = (0, 0)
        self._asked, self._settled = 0, False
        self.pushed_id, self.push_ns = "", 0

    def begin_round(self) -> None:
        self.blocked, self._asked, self._settled = [], 0, False

    def is_in_the_way_of(self, job: Workload) -> bool:
        return any(_compete(self._state, first.shape, job.shape) for first in self.blocked)

    def barred_to(self, job: Workload) -> frozenset[str]:
        state = self._state
        while not self._settled and self._asked < len(self.blocked):
            first, last = self.blocked[self._asked], self.reservation
            if not state.time_limited and (
                state.now < first.submitted_ns + PATIENCE_NS or gives_way(state, job, first)
            ):
                return frozenset()
            last = last if last and last.job.id == first.id else None
            if last is None or state.time_limited or not self._is_fresh(last):
                self.reservation = reserve(state, first, last.nodes if last else ())
                self._reserved_at = state.now, state.node_changes
            self._settled = self.reservation is not None
            self._asked += 1
        if self._settled and self.reservation and self.reservation.bars(state, job):
            return self.reservation.nodes
        return frozenset()

    def _is_fresh(self, reservation: Reservation) -> bool:
        """Without time limits, only a change of nodes or a new replica can spoil the choice."""
        state, (at_ns, node_changes) = self._state, self._reserved_at
        recent = not state.services or state.now < at_ns + RETRY_NS
        return reservation.start_ns == NEVER and node_changes == state.node_changes and recent


class Fronts:
    def __init__(self, state: ClusterState) -> None:
        self.all = [Front(state, number) for number in range(MAX_FRONTS)]

    def place_for(self, job: Workload) -> Front | None:
        """The front that a blocked job joins, if that still takes one."""
        for front in self.all:
            if not front.blocked or front.is_in_the_way_of(job):
                return front if len(front.blocked) < BLOCKED_CONSIDERED else None
        return None

    def before(self, job: Workload) -> list[Front]:
        return [front for front in self.all if front.blocked and front.is_in_the_way_of(job)]


def _compete(state: ClusterState, a: Shape, b: Shape) -> bool:
    """Whether one node might suit both."""
    both = (accepts(a.models, model) and accepts(b.models, model) for model in state.capacity.gpus)
    if a.models and b.models and a.models != b.models and not any(both):
        return False
    if not (a.selector and b.selector):
        return True
    labels = dict(a.selector)
    return all(labels.get(label, value) == value for label, value in b.selector)
