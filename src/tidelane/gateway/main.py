"""Starting a gateway. It keeps its last routes for as long as the server is away."""

import asyncio
import gc
import os
from functools import partial

from tidelane.client.link import Link, stay_linked
from tidelane.gateway import relay
from tidelane.gateway.front import Front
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
    async with relay.upstream_session(trusting(ca_file) if ca_file else True) as session:
        front = Front(session)
        async with relay.serving(front.handle, listener, tls):
            gc.freeze()
            await stay_linked(GATEWAY_PATH, ToGateway, partial(_talk, front, url))


async def _talk(front: Front, url: str, link: Link) -> None:
    await link.send(GatewayHello(url))
    await race(_follow_routes(front, url, link), _report_demand(front, link))


async def _follow_routes(front: Front, url: str, link: Link) -> None:
    async for message in link:
        if isinstance(message, Routes):
            if not front.routed.is_set():
                print(f"Gateway ready at {url}", flush=True)
            front.reroute(message)


async def _report_demand(front: Front, link: Link) -> None:
    last = None
    while True:
        demands = [lane.take_demand() for lane in front.lanes.values()]
        traffic = Traffic(tuple(demand for demand in demands if demand.peak))
        if traffic.demands or traffic != last:
            await link.send(last := traffic)
        await asyncio.sleep(MIN_GAP_S)
        await woken(front.demand_rose, HEARTBEAT_S)
