"""urllib3's pools of connections, set up for a server that may freeze or be replaced."""

import socket
from collections.abc import Callable
from typing import Any

import urllib3

from tidelane.host.listening import trusting
from tidelane.model.errors import Refused

MAX_IDLE_CONNECTIONS = 32


class NotSent(Exception):
    """No connection was made, so the request has had no effect."""


def pool_for(
    url: str, ca_file: str | None, connect_s: float, await_answer: Callable[[socket.socket], None]
) -> urllib3.HTTPConnectionPool:
    """`await_answer` is called when a request has been sent, and may raise to give it up."""
    try:
        if not url.lower().startswith(("http://", "https://")):
            raise ValueError(url)
        tls = {"ssl_context": trusting(ca_file)} if url.lower().startswith("https") else {}
        pool = urllib3.connection_from_url(url, maxsize=MAX_IDLE_CONNECTIONS, retries=False, **tls)
    except ValueError:
        raise Refused(f"{url} is not a URL. Write it like http://host:7420.") from None

    class Connection(pool.ConnectionCls):  # type: ignore[name-defined,misc]
        timeout: float | None

        def connect(self) -> None:
            # urllib3's own time-out for connecting would also limit the sending of an upload.
            timeout_s, self.timeout = self.timeout, connect_s
            try:
                super().connect()
            except (OSError, urllib3.exceptions.HTTPError) as error:
                raise NotSent(error) from None
            self.timeout = timeout_s
            self.sock.settimeout(timeout_s)

        def getresponse(self) -> Any:
            await_answer(self.sock)
            return super().getresponse()

    pool.ConnectionCls = Connection
    return pool


def root_cause(error: BaseException) -> BaseException:
    """The socket's own error, from under those that wrap it."""
    while not isinstance(error, OSError):
        inner = error.args[-1] if error.args else None
        if not isinstance(inner, BaseException) and not (inner := error.__cause__):
            break
        error = inner
    return error
