"""The way of a request through the gateway: what it means, which replica takes it, and back."""

import asyncio
import time
from functools import partial
from urllib.parse import unquote

from tidelane.gateway.attempt import Attempt
from tidelane.gateway.balancer import ServiceBalancer, ServiceGone
from tidelane.gateway.calls import Call, Calls
from tidelane.gateway.downstream import READ_TIMEOUT_S, Request
from tidelane.gateway.messages import Headers, Refusal, Response
from tidelane.gateway.ports import Ports, hide_credentials
from tidelane.gateway.replies import Reply
from tidelane.gateway.token_meter import Meter
from tidelane.gateway.token_watch import TokenWatch
from tidelane.gateway.upstream import SAFE_TO_REPEAT, Observer, Outcome, Upstreams
from tidelane.model.protocol import (
    ALLOCATION_HEADER,
    NODE_ERROR_HEADER,
    PROXY_KEY_HEADER,
    TIMEOUT_HEADER,
    Endpoint,
    Pass,
    Routes,
)
from tidelane.model.units import SECOND, roughly

MAX_WAITING = 10_000
MAX_REPEATS = 2
PROBE_TIMEOUT_NS = 10 * SECOND
_RETRY = {"Retry-After": "1"}


class Router:
    def __init__(self, upstreams: Upstreams, calls: Calls) -> None:
        self._upstreams, self.calls = upstreams, calls
        self.balancers: dict[str, ServiceBalancer] = {}
        self.watch = TokenWatch()
        self._ports = Ports(upstreams, self.watch)
        self.routed = asyncio.Event()
        self.demand_rose = asyncio.Event()

    def reroute(self, routes: Routes) -> None:
        before, self.balancers = self.balancers, {}
        for route in (route for route in routes.routes if route.only_for is None):
            balancer = before.pop(route.prefix, None) or ServiceBalancer(
                route, self.demand_rose.set
            )
            balancer.reroute(route)
            self.balancers[route.prefix] = balancer
        for deleted in before.values():
            deleted.close()
        self.calls.reroute(routes)
        keys = {digest: Pass("", expires_ns=key.expires_ns) for digest, key in routes.keys.items()}
        self.watch.update(routes.passes | keys)
        self._ports.reroute([r for r in routes.routes if r.only_for is not None], routes.passes)
        self.routed.set()

    async def handle(self, request: Request) -> Response | None:
        if self._ports.routes:
            path, mark, query = request.target.partition("?")
            _, owner, id_, below = (*path.split("/", 3), "", "", "")[:4]
            if port := self._ports.routes.get(unquote(f"/{owner}/{id_}")):
                return await self._ports.handle(request, port, f"/{below}{mark}{query}")
        call = self.calls.begin(request.method, request.target, request.headers, request.remote)
        try:
            if not call.reply:
                await self._serve(request, call)
        except Refusal as refusal:
            if not request.answering:
                call.failure(refusal.status, refusal.message, refusal.headers)
        finally:
            call.finish()
        return _response(call.reply) if call.reply else None

    async def _serve(self, request: Request, call: Call) -> None:
        began_s = time.monotonic()
        timeout_s = READ_TIMEOUT_S if call.at_v1 else call.route.request_timeout_ns / SECOND
        call.take_body(await request.read(timeout_s))
        if call.reply:
            return
        _apply_changes(call, request)
        if call.probe:
            await self._probe(request, call, call.probe)
            return
        if (balancer := self.balancers.get(call.route.prefix)) is None:
            raise _deleted()
        with balancer.counting():
            if call.route.auth:
                async with self.watch.while_valid(call.caller.digest):
                    await self._balance(request, call, balancer, began_s)
            else:
                await self._balance(request, call, balancer, began_s)

    async def _probe(self, request: Request, call: Call, endpoint: Endpoint) -> None:
        await self._forward(request, call, endpoint, PROBE_TIMEOUT_NS, _ProbeObserver(call))
        if not request.answering:
            raise Refusal(503, "the replica did not answer.", _RETRY)

    async def _balance(
        self, request: Request, call: Call, balancer: ServiceBalancer, began_s: float
    ) -> None:
        def failed(status: int, message: str) -> Refusal:
            balancer.refused(status, began_s)
            return Refusal(status, message, _RETRY)

        route = balancer.route
        if balancer.load > MAX_WAITING + len(route.endpoints) * route.concurrency:
            raise failed(503, f"more than the limit of {MAX_WAITING} requests are waiting.")
        # A replica may have acted on a request that it dropped, so only one without effects goes
        # again. A prompt goes again just once, since it may be what made the replica fail.
        repeats = MAX_REPEATS if request.method in SAFE_TO_REPEAT else int(call.is_repeatable)
        while True:
            try:
                attempt = balancer.try_pick(began_s, call.body) or await _wait_for_slot(
                    balancer, call, began_s
                )
            except TimeoutError:
                waited = roughly(route.queue_timeout_ns)
                raise failed(503, f"no replica was free within {waited}.") from None
            with attempt:
                endpoint, observer = attempt.endpoint, _AttemptObserver(call, attempt)
                attempt.on_lost = partial(self._upstreams.abort, endpoint.allocation)
                timeout_ns = route.request_timeout_ns
                outcome = await self._forward(request, call, endpoint, timeout_ns, observer)
            if request.answering or outcome is Outcome.CALLER_LEFT:
                return
            if outcome is Outcome.TIMED_OUT:
                waited = roughly(route.request_timeout_ns)
                raise failed(504, f"the replica sent nothing for {waited}, its request_timeout.")
            if outcome is Outcome.DROPPED and (repeats := repeats - 1) < 0:
                raise failed(502, "the replica's node dropped the connection.")

    async def _forward(
        self, request: Request, call: Call, endpoint: Endpoint, timeout_ns: int, observer: Observer
    ) -> Outcome:
        headers = request.headers
        headers[PROXY_KEY_HEADER], headers[ALLOCATION_HEADER] = endpoint.key, endpoint.allocation
        headers[TIMEOUT_HEADER] = str(timeout_ns)
        return await self._upstreams.forward(
            request, endpoint.url, call.target, timeout_ns / SECOND, observer, endpoint.allocation
        )


class _ProbeObserver(Observer):
    def __init__(self, call: Call) -> None:
        self._call = call

    def head(self, status: int, headers: Headers) -> None:
        self._call.answered(status, "")


class _Replacement(Meter):
    """Gives the caller another body in place of the answer's."""

    rewrites = True

    def __init__(self, body: bytes) -> None:
        super().__init__()
        self._body = body

    def feed(self, piece: bytes) -> bytes:
        return b""

    def flush(self) -> bytes:
        return self._body


class _AttemptObserver(Observer):
    """Shows one exchange to the balancer, which times it, and to the meter, which counts it."""

    def __init__(self, call: Call, attempt: Attempt) -> None:
        self._call, self._attempt = call, attempt
        self._meter: Meter | None = None

    def head(self, status: int, headers: Headers) -> None:
        self._attempt.head(status)
        self._meter = self._call.answered(status, headers.get("Content-Type", ""))
        if (message := headers.pop(NODE_ERROR_HEADER, None)) and self._call.at_v1:
            self._meter = _Replacement(self._call.failure(status, message).body)
        self.rewrites = self._meter is not None and self._meter.rewrites

    def body(self, piece: bytes) -> bytes:
        self._attempt.data()
        return self._meter.feed(piece) if self._meter else piece

    def tail(self) -> bytes:
        return self._meter.flush() if self._meter else b""

    def end(self, outcome: Outcome) -> None:
        if outcome is Outcome.COMPLETE:
            self._attempt.end()
            if self._meter and not self._meter.ended:
                self._meter.flush()
        elif outcome in (Outcome.DECLINED, Outcome.UNREACHABLE):
            self._attempt.decline()
        elif outcome in (Outcome.DROPPED, Outcome.TIMED_OUT):
            self._attempt.fail()
        elif not self._attempt.status:
            self._call.abandoned()


async def _wait_for_slot(balancer: ServiceBalancer, call: Call, began_s: float) -> Attempt:
    left_s = began_s + balancer.route.queue_timeout_ns / SECOND - time.monotonic()
    try:
        async with asyncio.timeout(left_s):
            return await balancer.pick(began_s, call.body)
    except ServiceGone:
        raise _deleted() from None


def _apply_changes(call: Call, request: Request) -> None:
    headers = request.headers
    for name, value in call.request_headers.items():
        if value is None:
            headers.popall(name, None)
        else:
            headers[name] = value
    if "Cookie" in headers:
        hide_credentials(headers, {})
    headers["X-Forwarded-For"] = request.remote
    request.body, request.answer_headers = call.body, call.response_headers


def _deleted() -> Refusal:
    return Refusal(404, "the service was deleted while this request waited.")


def _response(reply: Reply) -> Response:
    return Response(reply.status, reply.body, reply.headers)
