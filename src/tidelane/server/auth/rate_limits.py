"""Refusing a request that is too large or comes too often, before anything parses it."""

import os
import time

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tidelane.model.errors import Refused

MAX_BODY_BYTES = 8 << 20
REQUESTS_PER_S = 1000
BURST_S = 10
REMEMBERED_CALLERS = 10_000

_TOO_LARGE = f"the request is above the limit of {MAX_BODY_BYTES >> 20}MiB. Send it in parts."


class RequestLimits:
    def __init__(self, app: ASGIApp, per_s: int, streamed: str) -> None:
        """Routes below the path `streamed` hold their bodies to a limit of their own."""
        self._app, self._per_s, self._streamed = app, per_s, streamed
        self._paid_until_s: dict[int, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, streamed = Headers(scope=scope), scope["path"].startswith(self._streamed)
        if not self._admits(scope, headers):
            message = f"you are above the limit of {self._per_s} requests a second. Slow down."
            refusal = JSONResponse({"error": message}, 429, {"Retry-After": "1"})
        elif not streamed and int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            refusal = JSONResponse({"error": _TOO_LARGE}, 413)
        elif "\0" in scope["path"] or b"%00" in scope["query_string"]:
            refusal = JSONResponse({"error": "the URL holds a NUL. Remove it."}, 422)
        else:
            return await self._app(scope, receive if streamed else _bounded(receive), send)
        return await refusal(scope, receive, send)

    def _admits(self, scope: Scope, headers: Headers) -> bool:
        """Each request costs its caller a slice of time, and the caller may owe `BURST_S`."""
        address = (scope.get("client") or ("",))[0]
        caller = hash(headers.get("authorization") or headers.get("cookie") or address)
        now_s = time.monotonic()
        owed_s = max(self._paid_until_s.pop(caller, now_s) - now_s, 0)
        admitted = owed_s < BURST_S
        self._paid_until_s[caller] = now_s + owed_s + admitted / self._per_s
        if len(self._paid_until_s) > REMEMBERED_CALLERS:
            del self._paid_until_s[next(iter(self._paid_until_s))]
        return admitted


def requests_per_s() -> int:
    given = os.environ.get("TIDELANE_REQUESTS_PER_S") or str(REQUESTS_PER_S)
    if not (given.isdecimal() and int(given)):
        raise Refused(f'TIDELANE_REQUESTS_PER_S: "{given}" is not a count. Write one such as 1000.')
    return int(given)


def _bounded(receive: Receive) -> Receive:
    received = 0

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        return message

    return counting
