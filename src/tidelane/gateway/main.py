"""Starting a gateway. It keeps its last routes for as long as the server is away."""

import asyncio
import gc
import os
import ssl
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tidelane.client.link import ServerLink, stay_linked
from tidelane.gateway.calls import Calls
from tidelane.gateway.downstream import serving
from tidelane.gateway.lifecycle import Lifecycle
from tidelane.gateway.router import Router
from tidelane.gateway.upstream import Upstreams
from tidelane.gateway.workers import Worker, Workers
from tidelane.host.daemon import race, run_daemon, woken
from tidelane.host.listening import Listening, trusting
from tidelane.model.protocol import (
    GATEWAY_PATH,
    HEARTBEAT_S,
    GatewayHello,
    Routes,
    ToGateway,
    Traffic,
)

MIN_GAP_S = 0.01
LAST_REPORT_S = 5.0
"""How long a gateway that stops waits for the server to store its token counts."""
FIRST_ROUTES_S = 5.0
"""How long a worker leaves its callers in the kernel's queue while it has no routes."""


@dataclass(frozen=True)
class Options:
    listening: Listening
    workers: int
    shutdown_delay_s: float
    drain_timeout_s: float
    access_log: Path | None
    picker_port: int | None = None
    picker_host: str = "127.0.0.1"


def run(options: Options) -> None:
    tls, listener = options.listening.tls(), options.listening.bind()
    url = options.listening.url(listener)

    def work(worker: Worker) -> None:
        run_daemon(_serve(options, url, tls, worker))

    if options.workers == 1:
        work(Worker(listener))
    else:
        Workers(listener, options.workers, work).run()


async def _serve(options: Options, url: str, tls: ssl.SSLContext | None, worker: Worker) -> None:
    ca_file = os.environ.get("TIDELANE_CA_FILE")
    trusted = trusting(ca_file) if ca_file else None
    router = Router(Upstreams(trusted, remote=True), Calls(options.access_log))
    lifecycle = Lifecycle(router.handle, router.routed)
    running = asyncio.create_task(
        race(
            stay_linked(GATEWAY_PATH, ToGateway, partial(_talk, router, url)),
            _listen(options, url, tls, worker, router, lifecycle),
        )
    )
    if worker.lifeline is not None:
        lifecycle.stop_when_closed(worker.lifeline)
    try:
        await asyncio.shield(running)
    except asyncio.CancelledError:  # The first signal. A second one cancels the drain.
        lifecycle.stopping.set()
        await running


async def _listen(
    options: Options,
    url: str,
    tls: ssl.SSLContext | None,
    worker: Worker,
    router: Router,
    lifecycle: Lifecycle,
) -> None:
    if options.workers > 1:
        with suppress(TimeoutError):
            await asyncio.wait_for(router.routed.wait(), FIRST_ROUTES_S)
    async with _picker(options, router), serving(lifecycle.handle, worker.listener, tls) as server:
        gc.freeze()
        await race(lifecycle.stopping.wait(), router.routed.wait())
        if router.routed.is_set() and worker.index == 0 and not worker.restarted:
            print(f"Gateway ready at {url}", flush=True)
        await lifecycle.stopping.wait()
        await lifecycle.drain(server, options.shutdown_delay_s, options.drain_timeout_s)
    with suppress(TimeoutError):
        await asyncio.wait_for(router.calls.flush(), LAST_REPORT_S)


def _picker(options: Options, router: Router) -> AbstractAsyncContextManager[None]:
    if options.picker_port is None:
        return nullcontext()
    from tidelane.gateway import picker  # It needs an extra, and gRPC must not be forked.

    host, port, shared = options.picker_host, options.picker_port, options.workers > 1
    return picker.serving(router, host, port, shared, options.drain_timeout_s)


async def _talk(router: Router, url: str, link: ServerLink) -> None:
    await link.send(GatewayHello(url))
    await race(
        _follow_routes(router, link), _report_demand(router, link), router.calls.talk(link.send)
    )


async def _follow_routes(router: Router, link: ServerLink) -> None:
    async for message in link:
        if isinstance(message, Routes):
            router.reroute(message)
        else:
            router.calls.heard(message)


async def _report_demand(router: Router, link: ServerLink) -> None:
    last = None
    while True:
        demands = [balancer.take_demand() for balancer in router.balancers.values()]
        traffic = Traffic(tuple(demand for demand in demands if demand.peak))
        if traffic.demands or traffic != last:
            await link.send(last := traffic)
        await asyncio.sleep(MIN_GAP_S)
        await woken(router.demand_rose, HEARTBEAT_S)
