"""When an agent gives up on a replica, in virtual time."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest

from harness.virtual_time import now, run
from tidelane.agent import replica as module
from tidelane.model.protocol import Launch, Serving


def replica_at(port=0):
    launch = Launch("w", "chat", "ada", (), {}, None, (), 0, serving=Serving("/health", 0))
    return module.Replica(launch, "127.0.0.1", port, asleep=False)


class Server:
    """Stands in for the HTTP session. It answers probes until it goes quiet."""

    quiet = False

    @asynccontextmanager
    async def get(self, _):
        if self.quiet:
            await asyncio.sleep(1e6)
        content = asyncio.StreamReader()
        content.feed_eof()
        yield SimpleNamespace(ok=True, content=content, read=content.read)


@pytest.fixture
def survives(monkeypatch):
    """Whether a replica is still thought healthy after a scene."""
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=now, monotonic_ns=lambda: 0))

    async def play(scene):
        replica, server = replica_at(), Server()
        watching = asyncio.create_task(replica.watch(server, lambda: None))
        await asyncio.sleep(5)
        await scene(replica, server)
        return not watching.done()

    return lambda scene: run(play(scene))


async def request(replica, seconds):
    with replica.handling():
        await asyncio.sleep(seconds)


def test_callers_that_keep_trying_do_not_keep_a_hung_replica_alive(survives):
    async def scene(replica, server):
        server.quiet = True
        for _ in range(5):
            await request(replica, 9)

    assert not survives(scene)


def test_a_server_that_takes_one_long_request_at_a_time_is_merely_busy(survives):
    async def scene(replica, server):
        server.quiet = True
        for _ in range(5):
            await request(replica, 100)
            replica.progressed()

    assert survives(scene)


def test_a_patient_caller_is_no_excuse_for_a_server_that_can_do_two_things_at_once(survives):
    async def scene(replica, server):
        waiting = asyncio.create_task(request(replica, 50))
        await asyncio.sleep(5)
        server.quiet = True
        await waiting

    assert not survives(scene)


def test_a_probe_does_not_read_an_endless_answer():
    async def endless(_, writer):
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n" + bytes(1 << 20))
        await done.wait()
        writer.close()

    async def probe():
        async with (
            await asyncio.start_server(endless, "127.0.0.1", 0) as server,
            aiohttp.ClientSession() as session,
        ):
            replica = replica_at(server.sockets[0].getsockname()[1])
            watching = asyncio.create_task(replica.watch(session, done.set))
            await asyncio.wait_for(done.wait(), 8)
            watching.cancel()

    done = asyncio.Event()
    asyncio.run(probe())
