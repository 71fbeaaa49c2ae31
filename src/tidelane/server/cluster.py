"""The one writer: events in, one step, one commit, and only then answers and orders out."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator

from sqlalchemy.exc import SQLAlchemyError

from tidelane.core.engine import Engine
from tidelane.core.queries import ClusterState
from tidelane.host.daemon import woken
from tidelane.model.changes import Answer, Decision
from tidelane.model.errors import TidelaneError, Unavailable
from tidelane.model.events import Event
from tidelane.model.units import SECOND
from tidelane.model.views import Applied
from tidelane.store.database import cause_of, explained
from tidelane.store.journal import Journal
from tidelane.store.leadership import Deposed

log = logging.getLogger(__name__)

MAX_SLEEP_S = 60.0
AFTER_FAILURE_S = 1.0
BATCH_WITHIN_S = 0.05
REST_PER_WORK = 0.5
"""A request takes many turns of the event loop, and would wait for a slice of backlog in each."""
MAX_REST_S = 0.02

Listener = Callable[[list[Event], Decision], None]


class Cluster:
    """A step and its commit run without yielding, so other tasks see only what is on disk."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.engine = Engine(journal.load())
        self.engine.state.now = time.time_ns()
        self.listeners: list[Listener] = []
        """Called after each commit, with the events that led to it. They must be quick."""
        self.on_reload: list[Callable[[], None]] = []
        """Called when a step was lost, and what was posted for it must be said again."""
        self.events: list[Event] = []
        """Those of the latest step, so that a projection can tell whose answers it is given."""
        self.last_step_s = 0.0
        self.failure = ""
        """Why the last commit failed; empty if it did not."""
        self._inbox: list[tuple[Event, asyncio.Future[Answer] | None]] = []
        self._wake = asyncio.Event()
        self._snapshot: Iterator[None] | None = None
        self._stopped: Unavailable | None = None

    @property
    def state(self) -> ClusterState:
        return self.engine.state

    def post(self, event: Event) -> None:
        self._inbox.append((event, None))
        self._wake.set()

    def post_batched(self, event: Event) -> None:
        """For news that can wait for the next step, so that heartbeats do not each cause one."""
        if not self._inbox:
            asyncio.get_running_loop().call_later(BATCH_WITHIN_S, self._wake.set)
        self._inbox.append((event, None))

    async def ask(self, event: Event) -> list[Applied]:
        """Returns once the event's effects are durable; raises what the core refused it with."""
        if self._stopped:
            raise self._stopped
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._inbox.append((event, future))
        self._wake.set()
        answer = await future
        if isinstance(answer, TidelaneError):
            raise answer
        return list(answer or ())

    async def run(self) -> None:
        """Raises `Unavailable` when the database is out of reach or has another leader."""
        try:
            while True:
                began_s = time.perf_counter()
                if not self._step():
                    await asyncio.sleep(AFTER_FAILURE_S)
                self._advance_snapshot()
                due_s = (
                    0 if self._snapshot else (self.engine.next_step_ns - time.time_ns()) / SECOND
                )
                rest_s = min((time.perf_counter() - began_s) * REST_PER_WORK, MAX_REST_S)
                await woken(self._wake, min(max(due_s, rest_s, 0.001), MAX_SLEEP_S))
        finally:
            self._stopped = Unavailable("this server has stopped leading. Try again.")
            _answer(self._inbox, [self._stopped] * len(self._inbox))

    def _step(self) -> bool:
        inbox, self._inbox = self._inbox, []
        self.events = events = [event for event, _ in inbox]
        began_s = time.perf_counter()
        try:
            decision = self.engine.step(time.time_ns(), events)
            if decision.changes:
                self.journal.commit(self.state.now, decision)
                self.failure = ""
        except Exception as error:
            self.failure = _explain(error)
            _answer(inbox, [Unavailable(self.failure)] * len(inbox))
            if isinstance(error, Deposed):
                raise
            self._start_over()
            return False
        self.last_step_s = time.perf_counter() - began_s
        for listener in self.listeners:
            try:
                listener(events, decision)
            except Exception:
                log.exception("a listener failed")
        _answer(inbox, decision.answers)
        return True

    def _advance_snapshot(self) -> None:
        if self._snapshot is None and self.journal.wants_snapshot:
            self._snapshot = self.journal.snapshot_in_slices(self.state.records())
        if self._snapshot:
            try:
                next(self._snapshot)
            except StopIteration:
                self._snapshot = None
            except SQLAlchemyError as error:
                log.warning("cannot write a snapshot: %s", cause_of(error))
                self._snapshot = None

    def _start_over(self) -> None:
        """Memory is ahead of the disk, so go back to the disk."""
        self._snapshot = None
        with explained("cannot read the database"):
            self.engine = Engine(self.journal.load())
        self.state.now = time.time_ns()
        for reloaded in self.on_reload:
            reloaded()


def _explain(error: Exception) -> str:
    if isinstance(error, Deposed):
        return str(error)
    if isinstance(error, SQLAlchemyError):
        message = f"the server cannot write to its database: {cause_of(error)}."
        log.error("%s", message)
        return message
    log.error("a step failed", exc_info=error)
    return "the server failed to decide. Its log has the details."


def _answer(
    inbox: list[tuple[Event, "asyncio.Future[Answer] | None"]], answers: list[Answer]
) -> None:
    for (_, future), answer in zip(inbox, answers, strict=True):
        if future and not future.done():
            future.set_result(answer)
