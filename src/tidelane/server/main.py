"""A server's life: standing by, leading, and standing by again.

All that a leader needs is imported with this module, so a standby takes over quickly.
"""

import asyncio
import gc
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from tidelane.host.daemon import race
from tidelane.host.home import (
    Access,
    claim,
    default_database,
    home,
    private_folder,
    saved_access,
    unix_user,
)
from tidelane.host.listening import Listening
from tidelane.model.errors import Unavailable
from tidelane.model.identity import Role
from tidelane.server.app import make_app
from tidelane.server.context import Context
from tidelane.server.controllers.chart import chart_release
from tidelane.server.ha.leader import Leader
from tidelane.server.ha.standby import Standby
from tidelane.server.wiring import wire
from tidelane.store.database import connect, explained
from tidelane.store.leadership import Term
from tidelane.store.migrations import bring_up_to_date

log = logging.getLogger(__name__)

SHUTDOWN_GRACE_S = 1


class _Http(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process has handlers of its own.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """A followed log never ends. Its reader takes a hang-up for an outage, and comes back."""
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([closing], timeout=SHUTDOWN_GRACE_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # Requests learn that nobody awaits their answers.
        for request in self.server_state.tasks:
            request.cancel()
        await closing


def _quiet_when_cancelled(app: ASGIApp) -> ASGIApp:
    async def quiet(scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(asyncio.CancelledError):
            await app(scope, receive, send)

    return quiet


async def serve(listening: Listening, database_url: str | None) -> None:
    claim(home(), "server")
    private_folder(home() / "logs")
    await _Server(listening, database_url or default_database()).run()


class _Server:
    def __init__(self, listening: Listening, database_url: str) -> None:
        self._listening, self._database_url = listening, database_url
        self._release = chart_release()
        self._tls, self._listener = listening.tls(), listening.bind()
        self._url = listening.url(self._listener)
        self._database = connect(database_url)
        self._standby = Standby(self._database, self._url)
        self._announced = False

    async def run(self) -> None:
        epoch = self._standby.join()
        try:
            while True:
                try:
                    await self._lead(epoch or await self._stand_by())
                except Unavailable as error:
                    if self._database.dialect.name == "sqlite":
                        raise
                    log.warning("standing by: %s", error)
                epoch = None
        finally:
            self._standby.leave()

    async def _stand_by(self) -> int:
        ready = partial(self._announce, "Server standing by")
        answering = asyncio.create_task(self._answer_requests(self._standby, ready))
        try:
            return await self._standby.win()
        finally:
            answering.cancel()
            await asyncio.gather(answering, return_exceptions=True)

    async def _lead(self, epoch: int) -> None:
        # Each term has connections of its own, so a straggler from an earlier one stays fenced.
        leader = Leader(Term(connect(self._database_url), epoch))
        try:
            with explained("cannot use the database"):
                with leader.term.database.begin() as connection:
                    bring_up_to_date(connection)
                context, controllers = wire(leader, home(), self._url, self._release)
                await race(
                    *(run() for run in controllers),
                    leader.hold(),
                    context.cluster.run(),
                    self._answer_requests(make_app(context), partial(self._open_up, context)),
                )
        finally:
            leader.step_down()
            leader.term.database.dispose()
            gc.unfreeze()

    async def _answer_requests(self, app: ASGIApp, ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            _quiet_when_cancelled(app),
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            ws="websockets-sansio",
            ws_per_message_deflate=False,
            ws_ping_interval=None,
            timeout_keep_alive=75,
        )
        config.load()
        config.ssl = self._tls
        http = _Http(config)
        # It closes the copy. The port stays open, so callers wait through a change of role.
        copy: socket.socket = self._listener.dup()
        serving = asyncio.create_task(http.serve([copy]))
        try:
            while not (http.started or serving.done()):
                await asyncio.sleep(0.005)
            if http.started:
                ready()
            await asyncio.shield(serving)
        finally:
            http.should_exit = True
            await serving

    def _open_up(self, context: Context) -> None:
        gc.freeze()  # Or a full collection would walk every imported module, mid-request.
        gc.set_threshold(50_000, 20, 100)
        saved = saved_access()
        known = context.tokens.identify(saved.token) if saved else None
        if saved and known and known.admin:
            token = saved.token
        else:
            token = context.tokens.create(unix_user(), Role.ADMIN)
        certificate = self._listening.tls_cert
        Access(self._url, token, str(certificate.absolute()) if certificate else None).save()
        self._announce("Server ready")

    def _announce(self, what: str) -> None:
        """Whoever started the process reads one line of its output, and no more."""
        if self._announced:
            log.info("%s at %s", what, self._url)
        else:
            print(f"{what} at {self._url}", flush=True)
        self._announced = True
