"""Writing to the audit log. A request that changes something is noted even if its route is mute."""

import logging
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import SQLAlchemyError

from tidelane.model.errors import Forbidden, NotFound, Refused, TidelaneError
from tidelane.model.identity import Identity
from tidelane.model.team_views import AuditEntry
from tidelane.server.context import Context
from tidelane.store.audit import append_entries
from tidelane.store.database import cause_of

log = logging.getLogger(__name__)

LONGEST_TEXT = 1000

Deed = tuple[str, str, str]
"""A target, what became of it, and a detail."""

_noted: ContextVar[bool] = ContextVar("noted", default=False)


def note(server: Context, caller: Identity, action: str, deeds: Iterable[Deed] = ()) -> None:
    """Takes the place of the request's own entry, so with no deeds it says that nothing changed."""
    _noted.set(True)
    entries = [
        AuditEntry(time.time(), caller.user, caller.role, action, *map(_storable, deed))
        for deed in deeds
    ]
    try:
        if entries:
            append_entries(server.database, entries)
    except (SQLAlchemyError, TidelaneError) as error:
        # The change itself is made, so failing its request would only mislead.
        cause = cause_of(error) if isinstance(error, SQLAlchemyError) else error
        log.error("cannot write to the audit log (%s): %s", cause, entries)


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


def _storable(text: str) -> str:
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text[:LONGEST_TEXT])
