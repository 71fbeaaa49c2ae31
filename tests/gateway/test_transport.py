"""One hop of the proxy between real sockets: framing, limits and time-outs."""

import asyncio
import hashlib
import socket
import ssl
from contextlib import asynccontextmanager
from functools import wraps
from types import SimpleNamespace

import aiohttp
import pytest
import trustme
import uvloop
from aiohttp import web

from tidelane.gateway.downstream import serving
from tidelane.gateway.messages import failure
from tidelane.gateway.upstream import Observer, Outcome, Upstreams

MIB = 1 << 20
GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
FRAMINGS = {
    "sized": b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello",
    "chunked": CHUNKED + b"2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
    "until close": b"HTTP/1.0 200 OK\r\n\r\nhello",
    "line feeds alone": b"HTTP/1.1 200 OK\r\nContent-Length: 5\n\nhello",
    "after early hints": b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.0 200 OK\r\n\r\nhello",
}


def on_uvloop(test):
    @wraps(test)
    def run(**fixtures):
        uvloop.run(asyncio.wait_for(test(**fixtures), 20))

    return run


class Recorder(Observer):
    def __init__(self):
        self.seen, self.outcomes = b"", asyncio.Queue()

    def body(self, piece):
        self.seen += piece
        return piece.upper()

    def tail(self):
        return b"!"

    def end(self, outcome):
        self.outcomes.put_nowait(outcome)


@asynccontextmanager
async def proxy_to(replica, timeout_s=60, tls=None, trusted=None, **limits):
    """`replica` is an aiohttp server, or a callback for `asyncio.start_server`."""
    loop, address = asyncio.get_running_loop(), {"host": "127.0.0.1", "port": 0, "ssl": tls}
    if isinstance(replica, web.Server):
        upstream = await loop.create_server(replica, **address)
    else:
        upstream = await asyncio.start_server(replica, **address)
    scheme = "https" if tls else "http"
    url = f"{scheme}://127.0.0.1:{upstream.sockets[0].getsockname()[1]}"
    hop = SimpleNamespace(observer=Recorder(), upstreams=Upstreams(trusted, remote=True))

    async def handle(request):
        await request.read(timeout_s)
        outcome = await hop.upstreams.forward(
            request, url, request.target, timeout_s, hop.observer, "replica"
        )
        return None if request.answering else failure(502, outcome.name)

    listener = socket.create_server(("127.0.0.1", 0))
    hop.address, hop.outcome = listener.getsockname(), hop.observer.outcomes.get
    hop.url = f"{scheme}://127.0.0.1:{hop.address[1]}"
    async with (
        serving(handle, listener, tls, **limits) as hop.server,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trusted or True)) as hop.client,
    ):
        yield hop
    upstream.close()


def says(answer, *, bytewise=False, hangs=False):
    async def replica(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for piece in [bytes([byte]) for byte in answer] if bytewise else [answer]:
            writer.write(piece)
            await asyncio.sleep(0.001)
        if hangs:
            await reader.read()
        writer.close()

    return replica


async def echo(request):
    body = await request.content.read()
    return web.Response(body=body, headers={"Seen": ",".join(sorted(request.headers))})


async def send(hop, data):
    reader, writer = await asyncio.open_connection(*hop.address)
    writer.write(data)
    return reader, writer


async def exchange(hop, data):
    reader, writer = await send(hop, data)
    answer = await reader.read()
    writer.close()
    return answer


@pytest.mark.parametrize("bytewise", [False, True])
@pytest.mark.parametrize("rewrites", [False, True])
@pytest.mark.parametrize("framing", FRAMINGS)
@on_uvloop
async def test_every_framing_reaches_the_caller_and_the_observer(framing, rewrites, bytewise):
    async with proxy_to(says(FRAMINGS[framing], bytewise=bytewise)) as hop:
        hop.observer.rewrites = rewrites
        answer = await hop.client.get(hop.url)
        assert await answer.read() == (b"HELLO!" if rewrites else b"hello")
        assert (hop.observer.seen, await hop.outcome()) == (b"hello", Outcome.COMPLETE)


@on_uvloop
async def test_an_http_1_0_caller_gets_no_chunks():
    async with proxy_to(says(FRAMINGS["chunked"])) as hop:
        assert (await exchange(hop, b"GET / HTTP/1.0\r\n\r\n")).endswith(b"\r\n\r\nhello")


@on_uvloop
async def test_the_answer_to_head_has_a_length_and_no_body():
    async with proxy_to(says(FRAMINGS["sized"][:-5], hangs=True)) as hop:
        assert (await hop.client.head(hop.url)).headers["Content-Length"] == "5"
        assert await hop.outcome() is Outcome.COMPLETE


@pytest.mark.parametrize("ending", [b"", b"not a chunk\r\n"])
@on_uvloop
async def test_half_an_answer_is_not_passed_off_as_a_whole_one(ending):
    async with proxy_to(says(CHUNKED + b"2\r\nhe\r\n" + ending, bytewise=True)) as hop:
        with pytest.raises(aiohttp.ClientError):
            await (await hop.client.get(hop.url)).read()
        assert await hop.outcome() is Outcome.DROPPED


@on_uvloop
async def test_what_a_replica_sends_after_its_answer_reaches_no_caller():
    second = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nextra"
    async with proxy_to(says(FRAMINGS["sized"] + second)) as hop:
        answer = await exchange(hop, b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert answer.endswith(b"hello")


@pytest.mark.parametrize("options", [{}, {"chunked": True}, {"expect100": True}], ids=str)
@on_uvloop
async def test_large_bodies_pass_both_ways_over_tls(options):
    authority, trusted = trustme.CA(), ssl.create_default_context()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(trusted)
    body = hashlib.shake_128().digest(MIB)
    async with proxy_to(web.Server(echo), tls=tls, trusted=trusted) as hop:
        for _ in range(2):
            answer = await hop.client.post(hop.url, data=body, **options)
            assert await answer.read() == body
        assert hop.server.held_bytes == 0


@on_uvloop
async def test_pipelined_requests_are_answered_in_order():
    post = b"POST / HTTP/1.1\r\nContent-Length: 3\r\n%b\r\n%b"
    requests = (
        post % (b"", b"one") + post % (b"", b"two") + post % (b"Connection: close\r\n", b"six")
    )
    async with proxy_to(web.Server(echo)) as hop:
        answers = (await exchange(hop, requests)).split(b"HTTP/1.1 200")[1:]
        assert [answer[-3:] for answer in answers] == [b"one", b"two", b"six"]


@on_uvloop
async def test_an_offer_of_http_2_is_passed_over_and_its_body_kept():
    offer = b"Connection: Upgrade, close\r\nUpgrade: h2c\r\nContent-Length: 5\r\n\r\nhello"
    async with proxy_to(web.Server(echo)) as hop:
        answer = await exchange(hop, b"POST / HTTP/1.1\r\n" + offer)
        assert answer.endswith(b"hello")
        assert b"Upgrade" not in answer


@on_uvloop
async def test_a_trailer_does_not_become_a_header():
    head = b"POST / HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
    async with proxy_to(web.Server(echo)) as hop:
        answer = await exchange(hop, head + b"2\r\nhi\r\n0\r\nLate: 1\r\n\r\n")
        assert b"Seen: Content-Length,Host\r\n" in answer


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"hello\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nLong: " + b"a" * 70_000, 431),
        (b"GET / HTTP/1.1\r\nLong: " + b"a" * 70_000 + b"\r\n\r\n", 431),
        (b"POST / HTTP/1.1\r\nContent-Length: 99999999\r\nExpect: 100-continue\r\n\r\n", 413),
        (b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf", 408),
    ],
    ids=["no HTTP", "two lengths", "endless head", "long head", "long body", "half a body"],
)
@on_uvloop
async def test_a_bad_request_is_refused(request_, status):
    async with proxy_to(web.Server(echo), timeout_s=0.2) as hop:
        reader, _writer = await send(hop, request_)
        assert int((await reader.readline()).split()[1]) == status


@on_uvloop
async def test_waiting_bodies_are_bounded_and_large_ones_leave_room_for_prompts():
    arrived, go = asyncio.Queue(), asyncio.Event()

    async def slow(request):
        arrived.put_nowait(len(await request.content.read()))
        await go.wait()
        return web.Response()

    async with proxy_to(web.Server(slow), max_held_bytes=8 * MIB) as hop:
        held = []
        for size in (5 * MIB, MIB, 100):
            held.append(asyncio.ensure_future(hop.client.post(hop.url, data=bytes(size))))
            assert await arrived.get() == size
            refused = await hop.client.post(hop.url, data=bytes(2 * MIB))
            assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        go.set()
        assert [answer.status for answer in await asyncio.gather(*held)] == [200] * 3
        assert hop.server.held_bytes == 0


@pytest.mark.parametrize("sent", [b"", CHUNKED + b"2\r\nhe\r\n"], ids=["nothing", "a token"])
@on_uvloop
async def test_a_replica_that_stops_sending_times_out(sent):
    async with proxy_to(says(sent, hangs=True), timeout_s=0.2) as hop:
        _streams = await send(hop, GET)
        assert await hop.outcome() is Outcome.TIMED_OUT


@on_uvloop
async def test_a_stream_may_last_longer_than_the_time_out():
    async with proxy_to(
        says(CHUNKED + b"1\r\na\r\n" * 400 + b"0\r\n\r\n", bytewise=True), 1
    ) as hop:
        assert await (await hop.client.get(hop.url)).read() == b"a" * 400


@on_uvloop
async def test_a_caller_that_does_not_read_times_out_and_little_is_buffered_for_it():
    async with proxy_to(says(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(64 * MIB)), timeout_s=1) as hop:
        _streams = await send(hop, GET)
        assert await hop.outcome() is Outcome.CALLER_STALLED
        assert len(hop.observer.seen) < 32 * MIB


@pytest.mark.parametrize("outcome", [Outcome.CALLER_LEFT, Outcome.DROPPED])
@on_uvloop
async def test_the_replica_is_hung_up_on_when_the_caller_leaves_or_it_is_aborted(outcome):
    hung_up = asyncio.Event()

    async def replica(reader, writer):
        await says(CHUNKED, hangs=True)(reader, writer)
        hung_up.set()

    async with proxy_to(replica) as hop:
        reader, writer = await send(hop, GET)
        await reader.readline()
        writer.close() if outcome is Outcome.CALLER_LEFT else hop.upstreams.abort("replica")
        await hung_up.wait()
        assert await hop.outcome() is outcome


@on_uvloop
async def test_a_get_goes_again_when_a_kept_connection_turns_out_closed():
    async def answers_once(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(FRAMINGS["sized"])
        await reader.read(1)
        writer.close()

    async with proxy_to(answers_once) as hop:
        methods = ("GET", "GET", "POST")
        statuses = [(await hop.client.request(method, hop.url)).status for method in methods]
        assert statuses == [200, 200, 502]


@pytest.mark.parametrize("connection", [b"close", b"Upgrade, close"])
@on_uvloop
async def test_a_post_that_offers_a_websocket_keeps_its_body(connection):
    offer = b"Connection: %b\r\nUpgrade: websocket\r\nContent-Length: 5\r\n\r\nhello" % connection
    async with proxy_to(web.Server(echo)) as hop:
        answer = await exchange(hop, b"POST / HTTP/1.1\r\n" + offer)
        assert answer.endswith(b"hello")
        assert b"Upgrade" not in answer


@on_uvloop
async def test_a_body_after_an_answer_to_head_does_not_reach_the_next_caller():
    async def replica(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(FRAMINGS["sized"][:-2])
        if await reader.read(1):  # The rest is still on its way when the next request is sent.
            writer.write(FRAMINGS["sized"][-2:])
        writer.close()

    async with proxy_to(replica) as hop:
        for _ in range(2):
            assert (await hop.client.head(hop.url)).status == 200
