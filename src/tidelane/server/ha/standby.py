"""A server that does not lead: it points callers to the leader, and takes over if it stops."""

import asyncio
import logging
import socket
import time
from contextlib import suppress

from sqlalchemy import Engine
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from tidelane.host.home import home
from tidelane.model.errors import TidelaneError, Unavailable
from tidelane.model.protocol import STANDBY_HEADER, Elsewhere, FromAgent
from tidelane.server.links.peer import Peer
from tidelane.store.database import explained
from tidelane.store.leadership import MOVED, LeaderRecord, enrol, read_seat, take_seat, withdraw
from tidelane.store.migrations import bring_up_to_date, check_format

log = logging.getLogger(__name__)

LOOK_EVERY_S = 0.1
SUSPECT_AFTER_S = 1.0
TAKE_OVER_AFTER_S = 2.5


class Standby:
    def __init__(self, database: Engine, url: str) -> None:
        self._database, self._url = database, url
        self._holder = f"{socket.gethostname()}:{home()}"
        self._seen: LeaderRecord | None = None
        self._seen_at_s = 0.0
        self._trouble = ""

    def join(self) -> int | None:
        """The epoch, if this server may lead at once."""
        with explained("cannot open the database"):
            with self._database.begin() as connection:
                if check_format(connection) is None:
                    bring_up_to_date(connection)
            enrol(self._database, self._holder, self._url)
        return self._look()

    def leave(self) -> None:
        with suppress(Unavailable), explained("cannot reach the database"):
            withdraw(self._database, self._holder)

    async def win(self) -> int:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            try:
                if epoch := await asyncio.to_thread(self._look):
                    return epoch
                self._trouble = ""
            except Unavailable as error:
                if not self._trouble:
                    log.warning("%s", error)
                self._seen, self._trouble = None, str(error)

    def _look(self) -> int | None:
        with explained("cannot reach the database"):
            leader = read_seat(self._database)
            if leader.holder == MOVED:
                raise TidelaneError("this database was moved. Name the new one with --database.")
            if leader != self._seen:
                self._seen, self._seen_at_s = leader, time.monotonic()
            # The lock on the state folder shows that an earlier holder of this name has ended.
            vacant = leader.holder in ("", self._holder) or self._database.dialect.name == "sqlite"
            if not vacant and self._quiet_s < TAKE_OVER_AFTER_S:
                return None
            with self._database.connect() as connection:
                check_format(connection)
            return take_seat(self._database, leader, self._holder, self._url)

    @property
    def _quiet_s(self) -> float:
        return time.monotonic() - self._seen_at_s

    @property
    def _leader_url(self) -> str:
        url = self._seen.url if self._seen and self._quiet_s < SUSPECT_AFTER_S else ""
        return "" if url == self._url else url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            peer = Peer(WebSocket(scope, receive, send), FromAgent)
            await peer.converse(lambda _: peer.send(Elsewhere(self._leader_url)))
        elif scope["type"] == "http":
            await self._answer(Request(scope))(scope, receive, send)

    def _answer(self, request: Request) -> Response:
        # The connection is closed so that nobody stays on this app once the server leads.
        headers = {STANDBY_HEADER: self._leader_url or "none", "Connection": "close"}
        if request.url.path == "/healthz":
            return JSONResponse({"status": "standby"}, 200, headers)
        if self._leader_url and request.url.path not in ("/readyz", "/metrics"):
            target = request.scope["raw_path"].decode("latin-1")
            query = f"?{request.url.query}" if request.url.query else ""
            return Response(None, 307, headers | {"Location": self._leader_url + target + query})
        cause = self._trouble or "this server is a standby. Try again, or ask the leader."
        return JSONResponse({"error": cause}, 503, headers | {"Retry-After": "1"})
