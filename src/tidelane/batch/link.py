"""Messages between the members of one job. Both ends first prove that they know its key."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class MemberLink:
    """Raises `OSError` when the other end is gone or does not know the key."""

    def __init__(self, connection: socket.socket, key: str, calling: bool) -> None:
        from multiprocessing import AuthenticationError
        from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.own_address: str = connection.getsockname()[0]
        self._connection: Any = Connection(connection.detach())
        self._sending = threading.Lock()
        proofs = [deliver_challenge, answer_challenge]
        try:
            for prove in reversed(proofs) if calling else proofs:
                prove(self._connection, key.encode())
        except (AuthenticationError, AssertionError, EOFError, ValueError):
            raise ConnectionError("the other end is not part of this job") from None

    def send(self, data: bytes = b"", **fields: Any) -> None:
        with self._sending:
            self._connection.send_bytes(json.dumps(fields).encode() + b"\n" + data)

    def tell(self, data: bytes = b"", **fields: Any) -> None:
        """Send, and leave it to the reader to notice a broken link."""
        with suppress(OSError):
            self.send(data, **fields)

    def receive(self) -> tuple[dict[str, Any], bytes]:
        try:
            fields, _, data = self._connection.recv_bytes().partition(b"\n")
        except EOFError:
            raise ConnectionError("the link was closed") from None
        return json.loads(fields), data


def call(address: str, port: int, key: str) -> MemberLink:
    return MemberLink(socket.create_connection((address, port), timeout=30), key, calling=True)


def listen(address: str, port: int, key: str, talk: Callable[[MemberLink], None]) -> int:
    """Hand each caller to `talk` in a thread of its own. Returns the port."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, backlog=1024)

    def greet(connection: socket.socket) -> None:
        with suppress(OSError):
            talk(MemberLink(connection, key, calling=False))

    def accept() -> None:
        while True:
            with suppress(ConnectionError):
                in_background(greet, listener.accept()[0])

    in_background(accept)
    return int(listener.getsockname()[1])


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
