"""The one function that both the server and the simulator call."""

from collections.abc import Iterable

from tidelane.core.handlers import handle
from tidelane.core.lifecycle.binding import bind_nominated
from tidelane.core.lifecycle.timeouts import expire
from tidelane.core.provisioning.autoscaler import autoscale_pools
from tidelane.core.provisioning.lifecycle import reconcile_machines
from tidelane.core.scheduling.cycle import schedule_jobs
from tidelane.core.scheduling.descheduler import deschedule
from tidelane.core.services.autoscaler import scale_services
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import Answer, Decision
from tidelane.model.errors import TidelaneError
from tidelane.model.events import Event
from tidelane.model.records import Record


class Engine:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.state = ClusterState(records)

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
            return handle(event, self.state)
        except TidelaneError as error:
            self.state.roll_back(mark)
            return error
