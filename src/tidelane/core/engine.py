"""The one function that both the server and the simulator call."""

from collections.abc import Iterable
from functools import partial

from tidelane.core.handlers.table import handlers_with
from tidelane.core.lifecycle.backlog import work_off_backlog
from tidelane.core.lifecycle.binding import bind_nominated
from tidelane.core.lifecycle.copies import tend_caches
from tidelane.core.lifecycle.notifications import queue_notifications
from tidelane.core.lifecycle.timeouts import expire
from tidelane.core.provisioning.advance_reservations import ReservationKeeper
from tidelane.core.provisioning.autoscaler import PoolAutoscaler
from tidelane.core.provisioning.lifecycle import reconcile_machines
from tidelane.core.provisioning.registration import reopen
from tidelane.core.provisioning.rent_or_preempt import rents_instead
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.scheduling.cycle import SchedulingCycle
from tidelane.core.scheduling.descheduler import Descheduler
from tidelane.core.scheduling.leftover_memory import LeftoverMemory
from tidelane.core.scheduling.migration import Migrations
from tidelane.core.scheduling.staging import Staging
from tidelane.core.scheduling.vacating import Vacating
from tidelane.core.services.autoscaler import ReplicaAutoscaler
from tidelane.core.services.prefetch import Prefetcher
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import Answer, Decision
from tidelane.model.errors import TidelaneError
from tidelane.model.events import Event
from tidelane.model.records import Record


class Engine:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.state = state = ClusterState(records)
        scheduler = Scheduler(state, partial(rents_instead, state))
        self._handlers = handlers_with(scheduler)
        migrations = Migrations(scheduler)
        self.services = ReplicaAutoscaler(scheduler)
        self._descheduler = Descheduler(state, scheduler.placer, migrations)
        self._reservations, self._vacating = ReservationKeeper(state), Vacating(state, migrations)
        self._leftover_memory = LeftoverMemory(state)
        staging = Staging(scheduler)
        self._prefetcher = Prefetcher(state, staging, self.services.targets)
        self._jobs = SchedulingCycle(scheduler, migrations, staging)
        self._pools = PoolAutoscaler(scheduler, migrations, self.services)

    def step(self, now_ns: int, events: Iterable[Event] = ()) -> Decision:
        """Take in what happened, and decide all that follows from it."""
        state = self.state
        state.now = max(state.now, now_ns)
        # 1. Take in events, and what time alone has brought about.
        answers = [self._answer(event) for event in events]
        state.ring_alarms()
        expire(state, reopen)
        reconcile_machines(state)
        work_off_backlog(state)
        tend_caches(state)
        # 2. Empty the nodes that are due, and start the gangs whose victims have left.
        self._reservations.run()
        self._vacating.run()
        bind_nominated(state)
        # 3. Services go before jobs, since they outrank them.
        self.services.run()
        self._prefetcher.run()
        # 4. Clear GPUs that are bad or blocked, and then give each job its turn.
        self._descheduler.run()
        self._leftover_memory.free_up()
        self._jobs.run()
        # 5. Some of what was nominated just now has nobody to wait for.
        bind_nominated(state)
        # 6. Get nodes for what is still pending, and give back the idle ones.
        self._pools.run()
        self._vacating.note_arrivals()
        queue_notifications(state)
        return Decision(*state.end_step(), answers)

    @property
    def next_step_ns(self) -> int:
        """When to step again if no event comes first; `NEVER` if nothing is due."""
        return self.state.next_due_ns()

    def _answer(self, event: Event) -> Answer:
        mark = self.state.mark()
        try:
            return self._handlers[type(event)](event, self.state)
        except TidelaneError as error:
            self.state.roll_back(mark)
            return error
