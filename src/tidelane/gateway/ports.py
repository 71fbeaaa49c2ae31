"""The ports of jobs, such as notebooks. Only their owners and admins reach them."""

import asyncio
import hmac
import time

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from tidelane.gateway import relay, tunnel
from tidelane.model.identity import LINK_PARAMETER, WHOLE_PATH, bearer_token, digest, link_for
from tidelane.model.protocol import ALLOCATION_HEADER, PROXY_KEY_HEADER, Pass, Route

COOKIE = "tidelane-link"


class Ports:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self.routes: dict[str, Route] = {}
        self._passes: dict[str, Pass] = {}
        self._sockets: dict[web.WebSocketResponse, str] = {}
        """Those that are open, with the digest of the token that each rests on."""
        self._closing: set[asyncio.Task[bool]] = set()

    def reroute(self, routes: list[Route], passes: dict[str, Pass]) -> None:
        self.routes, self._passes = {route.prefix: route for route in routes}, passes
        for socket, token in list(self._sockets.items()):
            if not (socket.closed or self._holder(token)):
                closing = asyncio.create_task(
                    socket.close(code=aiohttp.WSCloseCode.POLICY_VIOLATION)
                )
                self._closing.add(closing)
                closing.add_done_callback(self._closing.discard)

    async def handle(
        self, request: web.BaseRequest, route: Route, below: str
    ) -> web.StreamResponse:
        headers = relay.end_to_end(request.headers)
        bearer = digest(bearer_token(headers.get("Authorization", "")))
        link = request.query.get(LINK_PARAMETER) or request.cookies.get(COOKIE, "")
        token = bearer if bearer in self._passes else _vouched_by(link, route, request)
        if (caller := self._holder(token)) is None:
            message = f'sign in with "tidelane link {route.service}", or send a Bearer token.'
            return relay.failure(401, message, {"WWW-Authenticate": "Bearer"})
        if not caller.admin and caller.user not in (route.only_for or ()):
            return relay.failure(403, "this job is not yours.")
        if not route.endpoints:
            return relay.failure(503, "the job is not running just now.", {"Retry-After": "5"})
        if LINK_PARAMETER in request.query and token != bearer:
            return _signed_in(request, link)
        hide_credentials(headers, self._passes)
        endpoint = route.endpoints[0]
        headers[PROXY_KEY_HEADER], headers[ALLOCATION_HEADER] = endpoint.key, endpoint.allocation
        headers["X-Forwarded-For"] = request.remote or ""
        headers["X-Forwarded-Prefix"] = _prefix(request)
        target = _prefix(request) + below if below.startswith(WHOLE_PATH) else below

        def opened(socket: web.WebSocketResponse) -> None:
            self._sockets = {s: t for s, t in self._sockets.items() if not s.closed}
            self._sockets[socket] = token

        return await tunnel.pass_on(request, self._session, endpoint.url + target, headers, opened)

    def _holder(self, token: str) -> Pass | None:
        holder = self._passes.get(token)
        return holder if holder and holder.expires_ns > time.time_ns() else None


def _prefix(request: web.BaseRequest) -> str:
    return "/".join(request.rel_url.raw_path.split("/")[:3])


def _vouched_by(link: str, route: Route, request: web.BaseRequest) -> str:
    """The digest of the token behind a link. A browser sends cookies for other sites' pages too."""
    token, origin = link.partition(".")[0], request.headers.get("Origin")
    if origin and origin.partition("://")[2] != request.host:
        return ""
    genuine = (link_for(token, route.service, endpoint.key) for endpoint in route.endpoints)
    given = link.encode(errors="replace")
    return (
        token
        if any(hmac.compare_digest(given, g.encode(errors="replace")) for g in genuine)
        else ""
    )


def _signed_in(request: web.BaseRequest, link: str) -> web.Response:
    """The link moves into a cookie, and so out of the address bar and the page's reach."""
    answer = web.Response(status=303)
    answer.headers["Location"] = str(request.rel_url.without_query_params(LINK_PARAMETER))
    path = _prefix(request)
    answer.set_cookie(COOKIE, link, path=path, httponly=True, samesite="Lax", secure=request.secure)
    return answer


def hide_credentials(headers: CIMultiDict[str], passes: dict[str, Pass]) -> None:
    """Whoever calls another's work must not hand it their token, even if it asks for none."""
    token = bearer_token(headers.get("Authorization", ""))
    if token.startswith("tl_") or (token and digest(token) in passes):
        del headers["Authorization"]
    cookies = (c.strip() for line in headers.popall("Cookie", []) for c in line.split(";"))
    if others := "; ".join(cookie for cookie in cookies if not cookie.startswith(f"{COOKIE}=")):
        headers["Cookie"] = others
