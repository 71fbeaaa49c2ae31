"""Writing to the audit log. A request that changes something is noted even if its route is mute."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from fastapi.exceptions import RequestValidationError
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import SQLAlchemyError

from tidelane.model.changes import Decision
from tidelane.model.errors import Forbidden, NotFound, Refused, TidelaneError
from tidelane.model.events import Event
from tidelane.model.identity import Identity
from tidelane.model.team_views import AuditEntry
from tidelane.model.views import Applied
from tidelane.server.cluster import Cluster
from tidelane.store.audit import append_entries
from tidelane.store.database import cause_of

log = logging.getLogger(__name__)

MAX_TEXT = 1000

_noted: ContextVar[bool] = ContextVar("noted", default=False)


class AuditItem(NamedTuple):
    """What an action did to one target."""

    target: str
    outcome: str
    detail: str = ""


def note_in(
    connection: Connection, caller: Identity, action: str, items: Iterable[AuditItem]
) -> None:
    """Inside the transaction of the change, so that neither is kept without the other."""
    _noted.set(True)
    append_entries(connection, _entries(caller, action, items))


class AuditLog:
    def __init__(self, cluster: Cluster, database: Engine) -> None:
        self._cluster, self._database = cluster, database
        self._unwritten: dict[int, Callable[[list[Applied]], list[AuditEntry]]] = {}
        """By the identity of the event that is being asked."""

    def note(self, caller: Identity, action: str, items: Sequence[AuditItem] = ()) -> None:
        """Takes the place of the request's own entry. No items say that nothing changed."""
        _noted.set(True)
        try:
            if items:
                with self._database.begin() as connection:
                    note_in(connection, caller, action, items)
        except (SQLAlchemyError, TidelaneError) as error:
            # What it tells of has happened, so failing its request would only mislead.
            cause = cause_of(error) if isinstance(error, SQLAlchemyError) else error
            entries = _entries(caller, action, items)
            log.error("cannot write to the audit log (%s): %s", cause, entries)

    async def ask(
        self,
        caller: Identity,
        action: str,
        event: Event,
        items: Callable[[list[Applied]], Sequence[AuditItem]],
    ) -> list[Applied]:
        """Ask the core. What `items` makes of its answer is committed with the decision."""
        self._unwritten[id(event)] = lambda answer: _entries(caller, action, items(answer))
        try:
            answer = await self._cluster.ask(event)
        finally:
            nothing_committed = self._unwritten.pop(id(event), None) is not None
        self.note(caller, action, items(answer) if nothing_committed else ())
        return answer

    @contextmanager
    def request(self, caller: Identity, action: str, target: str) -> Iterator[None]:
        """Notes how the block ended, unless something in it has written an entry of its own."""
        _noted.set(False)
        try:
            yield
        except Exception as error:
            detail = str(error) if isinstance(error, TidelaneError) else ""
            if not _noted.get():
                self.note(caller, action, [AuditItem(target, _outcome_of(error), detail)])
            raise
        if not _noted.get():
            self.note(caller, action, [AuditItem(target, "done")])

    def project(self, connection: Connection, _: int, decision: Decision) -> None:
        for event, answer in zip(self._cluster.events, decision.answers, strict=True):
            if id(event) in self._unwritten and not isinstance(answer, TidelaneError):
                append_entries(connection, self._unwritten.pop(id(event))(list(answer or ())))


def _outcome_of(error: Exception) -> str:
    if isinstance(error, Forbidden):
        return "forbidden"
    refused = isinstance(error, Refused | NotFound | RequestValidationError)
    return "refused" if refused else "failed"


def _entries(caller: Identity, action: str, items: Iterable[AuditItem]) -> list[AuditEntry]:
    who = caller.user, caller.role
    return [AuditEntry(time.time(), *who, action, *map(_storable, item)) for item in items]


def _storable(text: str) -> str:
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text[:MAX_TEXT])
