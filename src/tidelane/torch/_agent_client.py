"""The connection to the node's agent, which may restart at any time."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

RUN, PAUSE, OFFLOAD = "run", "pause", "offload"
REDIAL_S = 0.1


class AgentClient:
    """The last order stands while the agent is away, since the GPU may be someone else's."""

    def __init__(self, folder: str, ordered: Callable[[], None]) -> None:
        self._folder, self._ordered = folder, ordered
        self.goal, self.pace, self.stopping = RUN, False, False
        self.held_mib: list[int] = []
        self._facts: dict[str, object] = {}
        self._sending = threading.Lock()
        self._socket: socket.socket | None = None

    def open(self) -> None:
        # The first call is made at once, so that a replica is known before it is found healthy.
        self._dial()
        threading.Thread(target=self._listen, name="tidelane", daemon=True).start()

    def tell(self, **facts: object) -> None:
        with self._sending:
            if not facts.items() <= self._facts.items():
                self._facts.update(facts)
                self._send()

    def let_go(self) -> None:
        """In a forked child, whose copy would keep the connection open after its parent ends."""
        if self._socket:
            os.close(self._socket.detach())

    def _dial(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # The program may have set a default.
        try:
            # A socket's path may have only 107 bytes, so name it through the folder's descriptor.
            folder = os.open(self._folder, os.O_PATH)
            try:
                connection.connect(f"/proc/self/fd/{folder}/socket")
            finally:
                os.close(folder)
        except OSError:
            connection.close()
            return
        with self._sending:
            self._socket = connection
            self._send()

    def _send(self) -> None:
        if self._socket and self._facts:
            with suppress(OSError):
                self._socket.sendall(json.dumps(self._facts).encode() + b"\n", socket.MSG_NOSIGNAL)

    def _listen(self) -> None:
        while True:
            if connection := self._socket:
                with suppress(OSError, ValueError), connection.makefile("rb") as lines:
                    for order in map(json.loads, lines):
                        self.stopping = order.get("stopping", False)
                        self.held_mib = order.get("held_mib", [])
                        self.goal, self.pace = order["goal"], order["pace"]
                        self._ordered()
                with self._sending:
                    self._socket = None
                connection.close()
            time.sleep(REDIAL_S)
            self._dial()
