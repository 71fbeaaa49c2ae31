"""The ports of jobs, such as notebooks. Only their owners and admins reach them."""

import hmac
import time
from collections.abc import Iterator
from http.cookies import SimpleCookie

from yarl import URL

from tidelane.gateway.downstream import Request
from tidelane.gateway.messages import Headers, Response, failure
from tidelane.gateway.token_watch import TokenWatch
from tidelane.gateway.upstream import Outcome, Upstreams
from tidelane.model.identity import LINK_PARAMETER, WHOLE_PATH, bearer_token, digest, link_for
from tidelane.model.protocol import ALLOCATION_HEADER, PROXY_KEY_HEADER, Pass, Route

COOKIE = "tidelane-link"


class Ports:
    def __init__(self, upstreams: Upstreams, watch: TokenWatch) -> None:
        self._upstreams, self._watch = upstreams, watch
        self.routes: dict[str, Route] = {}
        self._passes: dict[str, Pass] = {}

    def reroute(self, routes: list[Route], passes: dict[str, Pass]) -> None:
        self.routes, self._passes = {route.prefix: route for route in routes}, passes

    async def handle(self, request: Request, route: Route, below: str) -> Response | None:
        headers, url = request.headers, URL(request.target, encoded=True)
        bearer = digest(bearer_token(headers.get("Authorization", "")))
        link = url.query.get(LINK_PARAMETER) or _link_in_cookie(headers)
        token = bearer if bearer in self._passes else _vouched_by(link, route, headers)
        caller = self._passes.get(token)
        if caller is None or caller.expires_ns <= time.time_ns():
            message = f'sign in with "tidelane link {route.service}", or send a Bearer token.'
            return failure(401, message, {"WWW-Authenticate": "Bearer"})
        if not caller.admin and caller.user not in (route.only_for or ()):
            return failure(403, "this job is not yours.")
        if not route.endpoints:
            return _not_running()
        if LINK_PARAMETER in url.query and token != bearer:
            return _signed_in(url, link, request.connection.secure)
        hide_credentials(headers, self._passes)
        endpoint = route.endpoints[0]
        headers[PROXY_KEY_HEADER], headers[ALLOCATION_HEADER] = endpoint.key, endpoint.allocation
        headers["X-Forwarded-For"] = request.remote
        headers["X-Forwarded-Prefix"] = _prefix(url)
        target = _prefix(url) + below if below.startswith(WHOLE_PATH) else below
        async with self._watch.while_valid(token):
            await request.read()
            outcome = await self._upstreams.forward(request, endpoint.url, target, None)
        if request.answering:
            return None
        if outcome is Outcome.DECLINED:
            return _not_running()
        return failure(502, "the job does not answer on its port. See its log.")


def _not_running() -> Response:
    return failure(503, "the job is not running just now.", {"Retry-After": "5"})


def _prefix(url: URL) -> str:
    return "/".join(url.raw_path.split("/")[:3])


def _cookies(headers: Headers) -> Iterator[str]:
    return (cookie.strip() for line in headers.getall("Cookie", []) for cookie in line.split(";"))


def _link_in_cookie(headers: Headers) -> str:
    pairs = (cookie.partition("=") for cookie in _cookies(headers))
    return {name: value for name, _, value in pairs}.get(COOKIE, "")


def _vouched_by(link: str, route: Route, headers: Headers) -> str:
    """The digest of the token behind a link. A browser sends cookies for other sites' pages too."""
    token, origin = link.partition(".")[0], headers.get("Origin")
    if origin and origin.partition("://")[2] != headers.get("Host"):
        return ""
    genuine = (link_for(token, route.service, endpoint.key) for endpoint in route.endpoints)
    given = link.encode(errors="replace")
    return (
        token
        if any(hmac.compare_digest(given, g.encode(errors="replace")) for g in genuine)
        else ""
    )


def _signed_in(url: URL, link: str, secure: bool) -> Response:
    """The link moves into a cookie, and so out of the address bar and the page's reach."""
    cookie = SimpleCookie({COOKIE: link})[COOKIE]
    cookie.update({"path": _prefix(url), "httponly": "1", "samesite": "Lax"})
    cookie["secure"] = secure
    location = str(url.without_query_params(LINK_PARAMETER))
    return Response(303, headers={"Location": location, "Set-Cookie": cookie.OutputString()})


def hide_credentials(headers: Headers, passes: dict[str, Pass]) -> None:
    """Whoever calls another's work must not hand it their token, even if it asks for none."""
    token = bearer_token(headers.get("Authorization", ""))
    if token.startswith("tl_") or (token and digest(token) in passes):
        del headers["Authorization"]
    others = "; ".join(c for c in _cookies(headers) if not c.startswith(f"{COOKIE}="))
    headers.popall("Cookie", None)
    if others:
        headers["Cookie"] = others
