"""What a caller's request meets: its route, the token check, and a replica."""

import asyncio
import time
from functools import partial
from urllib.parse import unquote

import aiohttp

from tidelane.gateway.balancer import ServiceBalancer
from tidelane.gateway.downstream import Request
from tidelane.gateway.handover import hand_over
from tidelane.gateway.messages import Headers, Response, failure
from tidelane.gateway.ports import Ports, hide_credentials
from tidelane.gateway.upstream import SAFE_TO_REPEAT, Observer, Outcome, Upstreams
from tidelane.model.identity import bearer_token, digest
from tidelane.model.protocol import (
    ALLOCATION_HEADER,
    PROXY_KEY_HEADER,
    TIMEOUT_HEADER,
    Pass,
    Route,
    Routes,
)
from tidelane.model.units import SECOND, roughly

MAX_WAITING = 10_000
_REPEATS = 2


class _Timing(Observer):
    def __init__(self, balancer: ServiceBalancer, began_s: float) -> None:
        self._balancer, self._began_s = balancer, began_s

    def head(self, status: int, headers: Headers) -> None:
        self._balancer.answered(status, time.monotonic() - self._began_s)


class Router:
    def __init__(self, session: aiohttp.ClientSession, upstreams: Upstreams) -> None:
        self._upstreams = upstreams
        self.balancers: dict[str, ServiceBalancer] = {}
        self._ports = Ports(session)
        self._passes: dict[str, Pass] = {}
        self.routed = asyncio.Event()
        self.demand_rose = asyncio.Event()

    def reroute(self, routes: Routes) -> None:
        balancers = {}
        for route in (route for route in routes.routes if route.only_for is None):
            balancers[route.prefix] = self.balancers.get(route.prefix) or ServiceBalancer(
                route, self.demand_rose.set
            )
            balancers[route.prefix].reroute(route)
        self.balancers, self._passes = balancers, routes.passes
        self._ports.reroute([r for r in routes.routes if r.only_for is not None], routes.passes)
        self.routed.set()

    async def handle(self, request: Request) -> Response | None:
        began_s = time.monotonic()
        path, mark, query = request.target.partition("?")
        _, owner, name, below = (*path.split("/", 3), "", "", "")[:4]
        if not self.routed.is_set():
            return failure(503, "the gateway has not yet heard from the server.")
        prefix, target = unquote(f"/{owner}/{name}"), f"/{below}{mark}{query}"
        if port := self._ports.routes.get(prefix):
            await hand_over(request, partial(self._ports.handle, route=port, below=target))
            return None
        if (balancer := self.balancers.get(prefix)) is None:
            return failure(404, 'no service is at this path. "tidelane ps" shows their URLs.')
        if refusal := self._refusal(request, balancer.route):
            return refusal
        await request.read(balancer.route.request_timeout_ns / SECOND)
        headers = request.headers
        hide_credentials(headers, self._passes)
        headers["X-Forwarded-For"] = request.remote
        headers["X-Forwarded-Prefix"] = f"/{owner}/{name}"
        with balancer.counting():
            return await self._forward(request, balancer, target, began_s)

    def _refusal(self, request: Request, route: Route) -> Response | None:
        if not route.auth:
            return None
        token = bearer_token(request.headers.get("Authorization", ""))
        caller = self._passes.get(digest(token))
        if caller is None or caller.expires_ns < time.time_ns():
            message = 'this service needs a Tidelane token. Send "Authorization: Bearer TOKEN".'
            return failure(401, message, {"WWW-Authenticate": "Bearer"})
        return None

    async def _forward(
        self, request: Request, balancer: ServiceBalancer, target: str, began_s: float
    ) -> Response | None:
        def fail(status: int, message: str) -> Response:
            balancer.answered(status, time.monotonic() - began_s)
            return failure(status, message, {"Retry-After": "1"})

        route, headers = balancer.route, request.headers
        if balancer.load > MAX_WAITING + len(route.endpoints) * route.concurrency:
            return fail(503, f"more than the limit of {MAX_WAITING} requests are waiting.")
        repeats = _REPEATS if request.method in SAFE_TO_REPEAT else 0
        headers[TIMEOUT_HEADER] = str(route.request_timeout_ns)
        while True:
            left_s = began_s + route.queue_timeout_ns / SECOND - time.monotonic()
            try:
                async with asyncio.timeout(left_s):
                    endpoint = await balancer.acquire()
            except TimeoutError:
                return fail(503, f"no replica was free within {roughly(route.queue_timeout_ns)}.")
            headers[PROXY_KEY_HEADER] = endpoint.key
            headers[ALLOCATION_HEADER] = endpoint.allocation
            try:
                outcome = await self._upstreams.forward(
                    request,
                    endpoint.url,
                    target,
                    route.request_timeout_ns / SECOND,
                    _Timing(balancer, began_s),
                    endpoint.allocation,
                )
                if request.answering:
                    return None
                balancer.cool_down(endpoint)
            finally:
                balancer.release(endpoint)
            if outcome is Outcome.TIMED_OUT:
                waited = roughly(route.request_timeout_ns)
                return fail(504, f"the replica sent nothing for {waited}, its request_timeout.")
            # The replica may have acted on it, so only a request without effects goes again.
            if outcome is Outcome.DROPPED and (repeats := repeats - 1) < 0:
                return fail(502, "the replica's node dropped the connection.")
