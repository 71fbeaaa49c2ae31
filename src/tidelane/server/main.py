"""Starting a server."""

import asyncio
import gc
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from tidelane.host.daemon import race
from tidelane.host.home import Access, claim, home, saved_access, unix_user
from tidelane.host.listening import Listening
from tidelane.model.identity import Role
from tidelane.server.app import make_app
from tidelane.server.context import Context
from tidelane.server.duties import begin_duties
from tidelane.store.database import open_database


class _Http(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process has handlers of its own.


async def serve(listening: Listening, database_url: str | None) -> None:
    listening.tls()
    claim(home(), "server")
    listener = listening.bind()
    database = open_database(database_url or f"sqlite:///{home() / 'tidelane.db'}")
    context = Context(database, home(), listening.url(listener))
    config = uvicorn.Config(
        make_app(context),
        log_config=None,
        access_log=False,
        server_header=False,
        ws="websockets-sansio",
        ws_per_message_deflate=False,
        ws_ping_interval=None,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=1,
        ssl_certfile=listening.tls_cert,
        ssl_keyfile=listening.tls_key,
    )
    await race(
        *begin_duties(context),
        context.cluster.run(),
        _answer_requests(_Http(config), listener, context, listening),
    )


async def _answer_requests(
    http: _Http, listener: socket.socket, context: Context, listening: Listening
) -> None:
    serving = asyncio.create_task(http.serve([listener]))
    try:
        while not (http.started or serving.done()):
            await asyncio.sleep(0.005)
        if http.started:
            gc.freeze()  # Or a full collection would walk every imported module, mid-request.
            _announce(context, listening)
        await asyncio.shield(serving)
    finally:
        http.should_exit = True
        await serving


def _announce(context: Context, listening: Listening) -> None:
    saved = saved_access()
    known = context.tokens.identify(saved.token) if saved else None
    if saved and known and known.admin:
        token = saved.token
    else:
        token = context.tokens.create(unix_user(), Role.ADMIN)
    ca_file = str(listening.tls_cert.absolute()) if listening.tls_cert else None
    Access(context.url, token, ca_file).save()
    print(f"Server ready at {context.url}", flush=True)
