"""Starting a gateway. It keeps its last routes for as long as the server is away."""

import asyncio
import gc
import os
from functools import partial

from tidelane.client.link import ServerLink, stay_linked
from tidelane.gateway import relay
from tidelane.gateway.downstream import serving
from tidelane.gateway.router import Router
from tidelane.gateway.upstream import Upstreams
from tidelane.host.daemon import race, woken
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


async def serve(listening: Listening) -> None:
    tls, listener = listening.tls(), listening.bind()
    url = listening.url(listener)
    ca_file = os.environ.get("TIDELANE_CA_FILE")
    trusted = trusting(ca_file) if ca_file else None
    async with relay.upstream_session(trusted or True) as session:
        router = Router(session, Upstreams(trusted, remote=True))
        async with serving(router.handle, listener, tls):
            gc.freeze()
            await stay_linked(GATEWAY_PATH, ToGateway, partial(_talk, router, url))


async def _talk(router: Router, url: str, link: ServerLink) -> None:
    await link.send(GatewayHello(url))
    await race(_follow_routes(router, url, link), _report_demand(router, link))


async def _follow_routes(router: Router, url: str, link: ServerLink) -> None:
    async for message in link:
        if isinstance(message, Routes):
            if not router.routed.is_set():
                print(f"Gateway ready at {url}", flush=True)
            router.reroute(message)


async def _report_demand(router: Router, link: ServerLink) -> None:
    last = None
    while True:
        demands = [balancer.take_demand() for balancer in router.balancers.values()]
        traffic = Traffic(tuple(demand for demand in demands if demand.peak))
        if traffic.demands or traffic != last:
            await link.send(last := traffic)
        await asyncio.sleep(MIN_GAP_S)
        await woken(router.demand_rose, HEARTBEAT_S)
