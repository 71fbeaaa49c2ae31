"""The one function that both the server and the simulator call."""

from collections.abc import Iterable

from tidelane.core.capacity.replicas import scale_services
from tidelane.core.fleet.sizing import size_pools
from tidelane.core.fleet.upkeep import tend_machines
from tidelane.core.handlers import handle
from tidelane.core.planning.promises import keep_promises
from tidelane.core.planning.relief import relieve
from tidelane.core.planning.rounds import schedule_jobs
from tidelane.core.state.state import State
from tidelane.core.timeouts import expire
from tidelane.model.changes import Answer, Decision
from tidelane.model.errors import TidelaneError
from tidelane.model.events import Event
from tidelane.model.records import Record


class Engine:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.state = State(records)

    def step(self, now_ns: int, events: Iterable[Event] = ()) -> Decision:
        """Take in what happened, and decide all that follows from it."""
        state = self.state
        state.now = max(state.now, now_ns)
        answers = [self._answer(event) for event in events]
        state.pop_alarms()
        expire(state)
        tend_machines(state)
        keep_promises(state)
        scale_services(state)
        relieve(state)
        schedule_jobs(state)
        keep_promises(state)
        size_pools(state)
        decision = Decision(state.changes, state.notices, answers)
        state.changes, state.notices = [], []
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
