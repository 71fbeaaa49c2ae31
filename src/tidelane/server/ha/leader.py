"""Keeping the lead, and noticing when it is gone."""

import asyncio
import time
from contextlib import suppress
from threading import Event, Thread

from tidelane.model.errors import Unavailable
from tidelane.store.database import explained
from tidelane.store.leadership import Term, server_urls

BEAT_S = 0.4
CUT_OFF_AFTER_BEATS = 12
"""A leader whose beats go unanswered lets its agents go, so that they find its successor."""
MAX_STALL_S = 30.0
"""The beat has a thread, so that one long step costs no lead. But a loop that hangs must."""


class Leader:
    def __init__(self, term: Term) -> None:
        self.term = term
        self._servers: tuple[str, ...] = ()
        self._awake_s = time.monotonic()
        self._unanswered = 0
        self._lost: Unavailable | None = None
        self._over = Event()
        self._beating = Thread(target=self._beat, name="beat", daemon=True)
        # A file has no standbys, and beats would only keep a laptop's disk awake.
        self._shared = term.database.dialect.name != "sqlite"
        if self._shared:
            self._beating.start()

    def servers(self) -> tuple[str, ...]:
        return self._servers

    def confirm(self) -> None:
        with explained("cannot reach the database"):
            self.term.confirm()

    async def hold(self) -> None:
        """Raises `Unavailable` when the lead is lost, or can no longer be shown."""
        while not self._lost:
            await asyncio.sleep(BEAT_S)
            self._awake_s = time.monotonic()
            self._unanswered += self._shared
            if self._unanswered > CUT_OFF_AFTER_BEATS:
                raise Unavailable("the database does not answer.")
        raise self._lost

    def step_down(self) -> None:
        self._over.set()
        if self._shared:
            self._beating.join(BEAT_S)

    def _beat(self) -> None:
        try:
            with explained("cannot reach the database"):
                while not self._over.is_set():
                    if time.monotonic() - self._awake_s < MAX_STALL_S:
                        self.term.beat()
                        self._servers = server_urls(self.term.database)
                    self._unanswered = 0
                    self._over.wait(BEAT_S)
        except Unavailable as error:
            self._lost = error
        else:
            with suppress(Unavailable), explained("cannot resign"):
                self.term.resign()
