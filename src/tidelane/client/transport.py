"""HTTP to whichever server leads."""

import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec
import urllib3
from urllib3.util import wait_for_read

from tidelane.client.connections import NotSent, pool_for, root_cause
from tidelane.host.home import Access
from tidelane.model import errors
from tidelane.model.protocol import STANDBY_HEADER

T = TypeVar("T")

FAILOVER_S = 10.0
CONNECT_S = 2.0
RETRY_S = 0.1

_BROKEN = (NotSent, urllib3.exceptions.HTTPError)
_ERRORS: dict[int, type[errors.TidelaneError]] = {
    401: errors.Unauthenticated,
    403: errors.Forbidden,
    404: errors.NotFound,
    429: errors.Unavailable,
    503: errors.Unavailable,
}


class _Failure(msgspec.Struct):
    error: str
    problems: list[errors.Problem] = []


class _Request(NamedTuple):
    method: str
    target: str
    body: bytes | None
    headers: dict[str, str]


class _NotLeader(Exception):
    def __init__(self, leader: str, cause: str) -> None:
        self.leader, self.cause = leader, cause


class Transport:
    """Keeps connections open, and follows the leader. Threads may share one."""

    def __init__(self, access: Access, timeout_s: float) -> None:
        self.access = access
        self._timeout_s = timeout_s
        self._urls = [access.url, *access.others]
        """The one that was last seen to lead comes first."""
        self._pools: dict[str, urllib3.HTTPConnectionPool] = {}

    @property
    def leader_url(self) -> str:
        """That of the server which answered last."""
        return self._urls[0]

    def call(
        self,
        method: str,
        path: str,
        answer: type[T],
        *,
        query: Mapping[str, Any] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """`path` is below `/api/v1`. A body of bytes is sent as it is, any other as JSON."""
        repeatable = method == "GET" or "Idempotency-Key" in (headers or {})
        request = self._request(method, path, query, body, headers)
        data = self._at_leader(
            lambda url: self._send(url, request, self._timeout_s).data, repeatable
        )
        try:
            return data if answer is bytes else msgspec.json.decode(data, type=answer)  # type: ignore[return-value]
        except msgspec.DecodeError:
            raise errors.TidelaneError(f"{self.access.url} is not a Tidelane server.") from None

    def stream(self, path: str, query: Mapping[str, Any] | None = None) -> Iterator[bytes]:
        request = self._request("GET", path, query, None, None)
        response = self._at_leader(lambda url: self._send(url, request, None), repeatable=True)
        with response:
            try:
                while chunk := response.read1(1 << 16):
                    yield chunk
            except _BROKEN as error:
                raise self._unreachable(self.leader_url, error) from None

    def close(self) -> None:
        pools, self._pools = self._pools, {}
        for pool in pools.values():
            pool.close()

    def _at_leader(self, attempt: Callable[[str], T], repeatable: bool) -> T:
        """A request that may have taken effect is sent again only if that does no harm."""
        deadline_s = time.monotonic() + min(FAILOVER_S, self._timeout_s)
        while True:
            url, leader = self._urls[0], ""
            try:
                return attempt(url)
            except _NotLeader as standby:
                failure: errors.TidelaneError = errors.Unavailable(standby.cause)
                # A token that was given for TLS is never sent in the clear.
                if urlsplit(standby.leader).scheme == urlsplit(url).scheme:
                    leader = standby.leader
                again = True
            except _BROKEN as error:
                failure = self._unreachable(url, error)
                again = len(self._urls) > 1 and isinstance(failure, errors.Unavailable)
                again &= repeatable or isinstance(error, NotSent)
            others = [other for other in self._urls if other not in (url, leader)]
            self._urls = [*filter(None, [leader]), *others, url]
            if not again or time.monotonic() > deadline_s:
                raise failure
            time.sleep(0 if leader else RETRY_S)

    def _pool(self, url: str) -> urllib3.HTTPConnectionPool:
        if (pool := self._pools.get(url)) is None:
            # A dead machine refuses nothing, so it must not take all the time there is.
            connect_s = CONNECT_S if len(self._urls) > 1 else self._timeout_s
            pool = pool_for(url, self.access.ca_file, connect_s, self._watch_for_successor)
            self._pools[url] = pool
        return pool

    def _request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None,
        body: object,
        headers: Mapping[str, str] | None,
    ) -> _Request:
        target = f"/api/v1{path}"
        if given := {name: value for name, value in (query or {}).items() if value is not None}:
            target += f"?{urlencode(given, doseq=True, errors='replace')}"
        raw = body is None or isinstance(body, bytes)
        return _Request(
            method,
            target,
            body if body is None or isinstance(body, bytes) else msgspec.json.encode(body),
            {
                "Authorization": f"Bearer {self.access.token}",
                "Content-Type": "application/octet-stream" if raw else "application/json",
                **(headers or {}),
            },
        )

    def _send(
        self, url: str, request: _Request, timeout_s: float | None
    ) -> urllib3.BaseHTTPResponse:
        response = self._pool(url).urlopen(
            request.method,
            urlsplit(url).path + request.target,
            request.body,
            request.headers,
            timeout=timeout_s,
            redirect=False,
            preload_content=False,
        )
        if response.status >= 300:
            error = self._error(response.status, response.data)
            if leader := response.headers.get(STANDBY_HEADER):
                raise _NotLeader(leader, str(error))
            raise error
        return response

    def _watch_for_successor(self, connection: socket.socket) -> None:
        """Wait for an answer to begin. A leader that froze never gives one, nor hangs up."""
        for _ in range(int(self._timeout_s / CONNECT_S) if len(self._urls) > 1 else 0):
            if wait_for_read(connection, CONNECT_S):
                return
            if any(map(self._leads, self._urls[1:])):
                raise ConnectionError("another server has taken over")

    def _leads(self, url: str) -> bool:
        try:
            with pool_for(url, self.access.ca_file, CONNECT_S, lambda _: None) as pool:
                path = f"{urlsplit(url).path}/readyz"
                return pool.urlopen("GET", path, timeout=CONNECT_S, redirect=False).status == 200
        except _BROKEN:
            return False

    def _error(self, status: int, data: bytes) -> errors.TidelaneError:
        try:
            failure = msgspec.json.decode(data, type=_Failure)
        except msgspec.DecodeError:
            failure = _Failure(f"{self.access.url} answered with HTTP status {status}.")
        if status in (413, 422):
            return errors.Refused(*(failure.problems or [errors.Problem(failure.error)]))
        return _ERRORS.get(status, errors.TidelaneError)(failure.error)

    def _unreachable(self, url: str, wrapped: Exception) -> errors.TidelaneError:
        error = root_cause(wrapped)
        if isinstance(error, ssl.SSLCertVerificationError):
            return errors.TidelaneError(
                f"the certificate of {url} is not trusted: {error.verify_message}. "
                "Set TIDELANE_CA_FILE to the one that signed it."
            )
        cause = (getattr(error, "strerror", None) or str(error) or "connection lost").lower()
        if others := [other for other in self._urls if other != url]:
            return errors.Unavailable(
                f"cannot reach the server at {url}: {cause}. "
                f"Check on it, and on {', '.join(others)}."
            )
        return errors.Unavailable(
            f"cannot reach the server at {url}: {cause}. "
            'Start it with "tidelane up", or check TIDELANE_URL.'
        )
