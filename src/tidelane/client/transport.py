"""HTTP to the server. It uses the standard library, because commands must start quickly."""

import http.client
import select
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from tidelane.host.home import Access
from tidelane.host.listening import trusting
from tidelane.model import errors
from tidelane.model.protocol import STANDBY_HEADER

T = TypeVar("T")

FAILOVER_S = 10.0
CONNECT_S = 2.0
RETRY_S = 0.1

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


class _NotSent(OSError):
    pass


def _readable(connection: http.client.HTTPConnection, within_s: float) -> bool:
    poll = select.poll()
    poll.register(connection.sock, select.POLLIN)
    return bool(poll.poll(within_s * 1000))


class Transport:
    """Keeps one connection open for each thread that calls it, and follows the leader."""

    def __init__(self, access: Access, timeout_s: float) -> None:
        self.access = access
        self._timeout_s = timeout_s
        self._urls = [access.url, *access.others]
        """The one that was last seen to lead comes first."""
        self._local = threading.local()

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
        data = self._at_leader(lambda url: self._exchange(url, request), repeatable)
        try:
            return data if answer is bytes else msgspec.json.decode(data, type=answer)  # type: ignore[return-value]
        except msgspec.DecodeError:
            raise errors.TidelaneError(f"{self.access.url} is not a Tidelane server.") from None

    def stream(self, path: str, query: Mapping[str, Any] | None = None) -> Iterator[bytes]:
        request = self._request("GET", path, query, None, None)
        with ExitStack() as stack:

            def begin(url: str) -> http.client.HTTPResponse:
                connection = stack.enter_context(closing(self._connection(url, None)))
                return self._send(connection, url, request)

            response = self._at_leader(begin, repeatable=True)
            try:
                while chunk := response.read1(1 << 16):
                    yield chunk
            except (OSError, http.client.HTTPException) as error:
                raise self._unreachable(self.leader_url, error) from None

    def close(self) -> None:
        if connection := getattr(self._local, "connection", None):
            connection.close()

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
            except (OSError, http.client.HTTPException) as error:
                failure = self._unreachable(url, error)
                again = len(self._urls) > 1 and isinstance(failure, errors.Unavailable)
                again &= repeatable or isinstance(error, _NotSent)
            others = [other for other in self._urls if other not in (url, leader)]
            self._urls = [*filter(None, [leader]), *others, url]
            if not again or time.monotonic() > deadline_s:
                raise failure
            time.sleep(0 if leader else RETRY_S)

    def _exchange(self, url: str, request: _Request) -> bytes:
        if getattr(self._local, "url", None) != url:
            self.close()
            self._local.connection, self._local.url = self._connection(url, self._timeout_s), url
        connection = self._local.connection
        if connection.sock and _readable(connection, 0):
            connection.close()  # The server has closed it; the next request opens another.
        try:
            return self._send(connection, url, request).read()
        except (OSError, http.client.HTTPException):
            connection.close()
            raise

    def _connection(self, url: str, timeout_s: float | None) -> http.client.HTTPConnection:
        try:
            parts = urlsplit(url)
            if parts.scheme == "https":
                context = trusting(self.access.ca_file)
                return http.client.HTTPSConnection(parts.netloc, timeout=timeout_s, context=context)
            if parts.scheme == "http":
                return http.client.HTTPConnection(parts.netloc, timeout=timeout_s)
        except (ValueError, http.client.InvalidURL):
            pass
        raise errors.Refused(f"{url} is not a URL. Write it like http://host:7420.")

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
        self, connection: http.client.HTTPConnection, url: str, request: _Request
    ) -> http.client.HTTPResponse:
        if connection.sock is None:
            self._open(connection)
        target = urlsplit(url).path + request.target
        # A server that refuses a body for its size may hang up early. Its answer still counts.
        with suppress(BrokenPipeError, ConnectionResetError):
            connection.request(request.method, target, request.body, request.headers)
        if len(self._urls) > 1:
            self._watch_for_successor(connection)
        response = connection.getresponse()
        if response.status >= 300:
            error = self._error(response.status, response.read())
            if leader := response.getheader(STANDBY_HEADER):
                raise _NotLeader(leader, str(error))
            raise error
        return response

    def _watch_for_successor(self, connection: http.client.HTTPConnection) -> None:
        """Wait for an answer to begin. A leader that froze never gives one, nor hangs up."""
        for _ in range(int(self._timeout_s / CONNECT_S)):
            if _readable(connection, CONNECT_S):
                return
            if any(map(self._leads, self._urls[1:])):
                raise TimeoutError("another server has taken over")

    def _leads(self, url: str) -> bool:
        try:
            with closing(self._connection(url, CONNECT_S)) as connection:
                connection.request("GET", f"{urlsplit(url).path}/readyz")
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False

    def _open(self, connection: http.client.HTTPConnection) -> None:
        timeout_s = connection.timeout
        try:
            # A dead machine refuses nothing, so it must not take all the time there is.
            connection.timeout = CONNECT_S if len(self._urls) > 1 else timeout_s
            connection.connect()
            connection.sock.settimeout(timeout_s)
        except ssl.SSLCertVerificationError:
            raise
        except OSError as error:
            raise _NotSent(error.errno, error.strerror or str(error)) from None
        finally:
            connection.timeout = timeout_s

    def _error(self, status: int, data: bytes) -> errors.TidelaneError:
        try:
            failure = msgspec.json.decode(data, type=_Failure)
        except msgspec.DecodeError:
            failure = _Failure(f"{self.access.url} answered with HTTP status {status}.")
        if status in (413, 422):
            return errors.Refused(*(failure.problems or [errors.Problem(failure.error)]))
        return _ERRORS.get(status, errors.TidelaneError)(failure.error)

    def _unreachable(self, url: str, error: Exception) -> errors.TidelaneError:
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
