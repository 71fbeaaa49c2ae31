"""What a caller's request meets: its route, the token check, and a replica."""

import asyncio
import time
from urllib.parse import unquote

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from tidelane.gateway import relay
from tidelane.gateway.balancer import ServiceBalancer
from tidelane.gateway.ports import Ports, hide_credentials
from tidelane.model.identity import bearer_token, digest
from tidelane.model.protocol import (
    ALLOCATION_HEADER,
    DECLINED_HEADER,
    PROXY_KEY_HEADER,
    Pass,
    Route,
    Routes,
)
from tidelane.model.units import SECOND, roughly

MAX_WAITING = 10_000
_SAFE_TO_REPEAT = frozenset({"GET", "HEAD", "OPTIONS"})
_REPEATS = 2


class Router:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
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

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        began_s = time.monotonic()
        path, mark, query = request.raw_path.partition("?")
        _, owner, name, below = (*path.split("/", 3), "", "", "")[:4]
        if not self.routed.is_set():
            return relay.failure(503, "the gateway has not yet heard from the server.")
        prefix, target = unquote(f"/{owner}/{name}"), f"/{below}{mark}{query}"
        if port := self._ports.routes.get(prefix):
            return await self._ports.handle(request, port, target)
        if (balancer := self.balancers.get(prefix)) is None:
            return relay.failure(404, 'no service is at this path. "tidelane ps" shows their URLs.')
        if refusal := self._refusal(request, balancer.route):
            return refusal
        if (body := await relay.read_body(request)) is None:
            limit = relay.MAX_BODY_BYTES >> 20
            return relay.failure(413, f"the request is above the limit of {limit}MiB.")
        headers = relay.end_to_end(request.headers)
        hide_credentials(headers, self._passes)
        headers["X-Forwarded-For"] = request.remote or ""
        headers["X-Forwarded-Prefix"] = f"/{owner}/{name}"
        with balancer.counting():
            return await self._forward(request, balancer, target, headers, body, began_s)

    def _refusal(self, request: web.BaseRequest, route: Route) -> web.Response | None:
        if not route.auth:
            return None
        token = bearer_token(request.headers.get("Authorization", ""))
        caller = self._passes.get(digest(token))
        if caller is None or caller.expires_ns < time.time_ns():
            message = 'this service needs a Tidelane token. Send "Authorization: Bearer TOKEN".'
            return relay.failure(401, message, {"WWW-Authenticate": "Bearer"})
        return None

    async def _forward(
        self,
        request: web.BaseRequest,
        balancer: ServiceBalancer,
        target: str,
        headers: CIMultiDict[str],
        body: bytes,
        began_s: float,
    ) -> web.StreamResponse:
        def fail(status: int, message: str) -> web.Response:
            balancer.answered(status, time.monotonic() - began_s)
            return relay.failure(status, message, {"Retry-After": "1"})

        if balancer.load > MAX_WAITING + len(balancer.route.endpoints) * balancer.route.concurrency:
            return fail(503, f"more than the limit of {MAX_WAITING} requests are waiting.")
        timeout_ns = balancer.route.queue_timeout_ns
        repeats = _REPEATS if request.method in _SAFE_TO_REPEAT else 0
        while True:
            try:
                async with asyncio.timeout(began_s + timeout_ns / SECOND - time.monotonic()):
                    endpoint = await balancer.acquire()
            except TimeoutError:
                return fail(503, f"no replica was free within {roughly(timeout_ns)}.")
            headers[PROXY_KEY_HEADER], headers[ALLOCATION_HEADER] = (
                endpoint.key,
                endpoint.allocation,
            )
            try:
                url = endpoint.url + target
                async with await relay.send(
                    self._session, request.method, url, headers, body
                ) as answer:
                    if DECLINED_HEADER not in answer.headers:
                        balancer.answered(answer.status, time.monotonic() - began_s)
                        return await relay.pass_back(request, answer)
                balancer.cool_down(endpoint)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                balancer.cool_down(endpoint)
            except aiohttp.ClientError:
                # The replica may have acted on it, so only a request without effects goes again.
                balancer.cool_down(endpoint)
                if (repeats := repeats - 1) < 0:
                    return fail(502, "the replica's node dropped the connection.")
            finally:
                balancer.release(endpoint)
