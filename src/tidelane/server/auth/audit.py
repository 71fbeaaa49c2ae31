"""Writing to the audit log. A request that changes something is noted even if its route is mute."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from fastapi.exceptions import RequestValidationError
from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from tidelane.model.changes import Decision
from tidelane.model.errors import Forbidden, NotFound, Refused, TidelaneError
from tidelane.model.events import Event
from tidelane.model.identity import Identity
from tidelane.model.team_views import AuditEntry
from tidelane.model.views import Applied
from tidelane.server.context import Context
from tidelane.store.audit import append_entries
from tidelane.store.database import cause_of

log = logging.getLogger(__name__)

MAX_TEXT = 1000

Deed = tuple[str, str, str]
"""A target, what became of it, and a detail."""

_noted: ContextVar[bool] = ContextVar("noted", default=False)


def note_in(connection: Connection, caller: Identity, action: str, deeds: Iterable[Deed]) -> None:
    """Inside the transaction of the change, so that neither is kept without the other."""
    _noted.set(True)
    append_entries(connection, _entries(caller, action, deeds))


def note(server: Context, caller: Identity, action: str, deeds: Sequence[Deed] = ()) -> None:
    """Takes the place of the request's own entry, so with no deeds it says that nothing changed."""
    _noted.set(True)
    try:
        if deeds:
            with server.database.begin() as connection:
                note_in(connection, caller, action, deeds)
    except (SQLAlchemyError, TidelaneError) as error:
        # What it tells of has happened, so failing its request would only mislead.
        cause = cause_of(error) if isinstance(error, SQLAlchemyError) else error
        log.error("cannot write to the audit log (%s): %s", cause, _entries(caller, action, deeds))


async def carry_out(
    server: Context,
    caller: Identity,
    action: str,
    event: Event,
    deeds: Callable[[list[Applied]], Sequence[Deed]],
) -> list[Applied]:
    """Ask the core. What `deeds` makes of its answer is committed with the decision."""
    unwritten = server.part(_Decisions).unwritten
    unwritten[id(event)] = lambda answer: _entries(caller, action, deeds(answer))
    try:
        answer = await server.cluster.ask(event)
    finally:
        nothing_committed = unwritten.pop(id(event), None) is not None
    note(server, caller, action, deeds(answer) if nothing_committed else ())
    return answer


class _Decisions:
    def __init__(self, server: Context) -> None:
        self._cluster = server.cluster
        self.unwritten: dict[int, Callable[[list[Applied]], list[AuditEntry]]] = {}
        """By the identity of the event that is being asked."""
        server.cluster.journal.projections.append(self._project)

    def _project(self, connection: Connection, _: int, decision: Decision) -> None:
        for event, answer in zip(self._cluster.events, decision.answers, strict=True):
            if id(event) in self.unwritten and not isinstance(answer, TidelaneError):
                append_entries(connection, self.unwritten.pop(id(event))(list(answer or ())))


@contextmanager
def audited(server: Context, caller: Identity, action: str, target: str) -> Iterator[None]:
    _noted.set(False)
    try:
        yield
    except Exception as error:
        refused = isinstance(error, Refused | NotFound | RequestValidationError)
        outcome = (
            "forbidden" if isinstance(error, Forbidden) else "refused" if refused else "failed"
        )
        detail = str(error) if isinstance(error, TidelaneError) else ""
        if not _noted.get():
            note(server, caller, action, [(target, outcome, detail)])
        raise
    if not _noted.get():
        note(server, caller, action, [(target, "done", "")])


def _entries(caller: Identity, action: str, deeds: Iterable[Deed]) -> list[AuditEntry]:
    who = caller.user, caller.role
    return [AuditEntry(time.time(), *who, action, *map(_storable, deed)) for deed in deeds]


def _storable(text: str) -> str:
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text[:MAX_TEXT])
