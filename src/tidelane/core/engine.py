"""The one function that both the server and the simulator call."""

from collections.abc import Iterable

from tidelane.core.explain.pending_reasons import PendingReasons
from tidelane.core.handlers.table import HANDLERS
from tidelane.core.lifecycle.binding import bind_nominated
from tidelane.core.lifecycle.timeouts import expire
from tidelane.core.placement.feasibility import Feasibility
from tidelane.core.placement.index import NodeIndexes
from tidelane.core.placement.request_mix import RequestMix
from tidelane.core.preemption.victim_index import VictimIndex
from tidelane.core.provisioning.autoscaler import Pace, autoscale_pools
from tidelane.core.provisioning.growth import Growth
from tidelane.core.provisioning.lifecycle import reconcile_machines
from tidelane.core.scheduling.cycle import schedule_jobs
from tidelane.core.scheduling.descheduler import Strain, deschedule
from tidelane.core.scheduling.migration import Migrations
from tidelane.core.scheduling.quota_reservations import Earmarks
from tidelane.core.scheduling.reservations import Fronts
from tidelane.core.scheduling.suspended import SuspendedJobs
from tidelane.core.services.autoscaler import scale_services
from tidelane.core.services.demand import DemandTracker
from tidelane.core.services.leftover_memory import Crowding
from tidelane.core.services.replica_index import ReplicaIndexes
from tidelane.core.services.spread import Domains
from tidelane.core.services.targets import Targets
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.offload_times import OffloadTimes
from tidelane.core.state.pools import Pools
from tidelane.core.state.queues import QueueTree
from tidelane.model.changes import Answer, Decision
from tidelane.model.errors import TidelaneError
from tidelane.model.events import Event
from tidelane.model.records import Record


class Engine:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.state = state = ClusterState(records)
        state.queues = QueueTree(state)
        state.pools = Pools(state)
        state.offload_times = OffloadTimes(state)
        state.demand = DemandTracker(state)
        state.request_mix = RequestMix(state)
        state.node_indexes = NodeIndexes(state)
        state.feasibility = Feasibility(state)
        state.victim_index = VictimIndex(state)
        state.fronts = Fronts(state)
        state.earmarks = Earmarks(state)
        state.migrations = Migrations(state)
        state.suspended_jobs = SuspendedJobs(state)
        state.strain = Strain(state)
        state.replica_indexes = ReplicaIndexes(state)
        state.domains = Domains(state)
        state.targets = Targets(state)
        state.crowding = Crowding(state)
        state.growth = Growth(state)
        state.pace = Pace(state)
        state.pending_reasons = PendingReasons(state)

    def step(self, now_ns: int, events: Iterable[Event] = ()) -> Decision:
        """Take in what happened, and decide all that follows from it."""
        state = self.state
        state.now = max(state.now, now_ns)
        answers = [self._answer(event) for event in events]
        state.pop_alarms()
        expire(state)
        reconcile_machines(state)
        bind_nominated(state)
        scale_services(state)
        deschedule(state)
        schedule_jobs(state)
        bind_nominated(state)
        autoscale_pools(state)
        decision = Decision(state.changes, state.timeline, answers)
        state.changes, state.timeline = [], []
        return decision

    @property
    def next_step_ns(self) -> int:
        """When to step again if no event comes first; `NEVER` if nothing is due."""
        return self.state.next_due_ns()

    def _answer(self, event: Event) -> Answer:
        mark = self.state.mark()
        try:
            return HANDLERS[type(event)](event, self.state)
        except TidelaneError as error:
            self.state.roll_back(mark)
            return error
