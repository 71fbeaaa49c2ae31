"""A gateway that speaks its protocol to a real server and reports traffic, but carries none."""

import asyncio
import itertools
import threading
import time
from contextlib import contextmanager

import aiohttp
import msgspec

from tidelane.gateway.usage import PERIOD_NS
from tidelane.model import protocol

INPUT_TOKENS, OUTPUT_TOKENS = 900, 250


async def _report(access, demands_now, names, stopped):
    async def send(message):
        await socket.send_bytes(msgspec.msgpack.encode(message))

    async def listen():
        async for _ in socket:
            pass

    headers = {"Authorization": f"Bearer {access['token']}"}
    async with (
        aiohttp.ClientSession(headers=headers) as session,
        session.ws_connect(access["url"] + protocol.GATEWAY_PATH, max_msg_size=0) as socket,
    ):
        await send(protocol.GatewayHello("http://127.0.0.1:7421"))
        listening, source = asyncio.create_task(listen()), f"reported-{time.time_ns()}"
        for second in itertools.takewhile(lambda _: not stopped.is_set(), itertools.count()):
            demands, period_ns = tuple(demands_now(second)), time.time_ns() // PERIOD_NS * PERIOD_NS
            rows = tuple(
                protocol.UsageRow(
                    *(period_ns, "callers", "", names[d.service], "model"),
                    *(d.requests * each for each in (1, INPUT_TOKENS, OUTPUT_TOKENS)),
                )
                for d in demands
            )
            await send(protocol.Traffic(demands))
            await send(protocol.Usage(source, second + 1, rows))
            await send(protocol.Ping(time.monotonic_ns()))
            await asyncio.to_thread(stopped.wait, 1)
        listening.cancel()


@contextmanager
def reported_traffic(live, services, demands_now):
    """Each second, report the `Demand`s that `demands_now(second)` gives, with their tokens."""
    names = {w.id: f"{w.owner}/{w.name}" for w in services}
    stopped = threading.Event()
    reporting = _report(live.access, demands_now, names, stopped)
    thread = threading.Thread(target=asyncio.run, args=(reporting,))
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
