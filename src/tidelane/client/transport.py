"""HTTP to the server. It uses the standard library, because commands must start quickly."""

import http.client
import select
import ssl
import threading
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from tidelane.host.home import Access
from tidelane.host.listening import trusting
from tidelane.model import errors

T = TypeVar("T")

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


class Transport:
    """Keeps one connection open for each thread that calls it."""

    def __init__(self, access: Access, timeout_s: float) -> None:
        self.access = access
        self._timeout_s = timeout_s
        self._local = threading.local()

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
        connection = getattr(self._local, "connection", None) or self._connection(self._timeout_s)
        self._local.connection = connection
        if connection.sock and select.select([connection.sock], [], [], 0)[0]:
            connection.close()  # The server has closed it; the next request opens another.
        try:
            data = self._send(connection, method, path, query, body, headers).read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise self._unreachable(error) from None
        try:
            return data if answer is bytes else msgspec.json.decode(data, type=answer)  # type: ignore[return-value]
        except msgspec.DecodeError:
            raise errors.TidelaneError(f"{self.access.url} is not a Tidelane server.") from None

    def stream(self, path: str, query: Mapping[str, Any] | None = None) -> Iterator[bytes]:
        connection = self._connection(None)
        try:
            response = self._send(connection, "GET", path, query, None, None)
            while chunk := response.read1(1 << 16):
                yield chunk
        except (OSError, http.client.HTTPException) as error:
            raise self._unreachable(error) from None
        finally:
            connection.close()

    def close(self) -> None:
        if connection := getattr(self._local, "connection", None):
            connection.close()

    def _connection(self, timeout_s: float | None) -> http.client.HTTPConnection:
        try:
            url = urlsplit(self.access.url)
            if url.scheme == "https":
                context = trusting(self.access.ca_file)
                return http.client.HTTPSConnection(url.netloc, timeout=timeout_s, context=context)
            if url.scheme == "http":
                return http.client.HTTPConnection(url.netloc, timeout=timeout_s)
        except (ValueError, http.client.InvalidURL):
            pass
        raise errors.Refused(f"{self.access.url} is not a URL. Write it like http://host:7420.")

    def _send(
        self,
        connection: http.client.HTTPConnection,
        method: str,
        path: str,
        query: Mapping[str, Any] | None,
        body: object,
        headers: Mapping[str, str] | None,
    ) -> http.client.HTTPResponse:
        target = f"{urlsplit(self.access.url).path}/api/v1{path}"
        if given := {name: value for name, value in (query or {}).items() if value is not None}:
            target += f"?{urlencode(given, doseq=True, errors='replace')}"
        raw = body is None or isinstance(body, bytes)
        connection.request(
            method,
            target,
            body if body is None or isinstance(body, bytes) else msgspec.json.encode(body),
            {
                "Authorization": f"Bearer {self.access.token}",
                "Content-Type": "application/octet-stream" if raw else "application/json",
                **(headers or {}),
            },
        )
        response = connection.getresponse()
        if response.status >= 300:
            raise self._error(response.status, response.read())
        return response

    def _error(self, status: int, data: bytes) -> errors.TidelaneError:
        try:
            failure = msgspec.json.decode(data, type=_Failure)
        except msgspec.DecodeError:
            failure = _Failure(f"{self.access.url} answered with HTTP status {status}.")
        if status in (413, 422):
            return errors.Refused(*(failure.problems or [errors.Problem(failure.error)]))
        return _ERRORS.get(status, errors.TidelaneError)(failure.error)

    def _unreachable(self, error: Exception) -> errors.TidelaneError:
        if isinstance(error, ssl.SSLCertVerificationError):
            return errors.TidelaneError(
                f"the certificate of {self.access.url} is not trusted: {error.verify_message}. "
                "Set TIDELANE_CA_FILE to the one that signed it."
            )
        cause = (getattr(error, "strerror", None) or str(error) or "connection lost").lower()
        return errors.Unavailable(
            f"cannot reach the server at {self.access.url}: {cause}. "
            'Start it with "tidelane up", or check TIDELANE_URL.'
        )
