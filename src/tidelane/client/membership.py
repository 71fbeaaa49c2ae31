"""The cluster that an agent or a gateway belongs to.

A server on another database lists none of a node's work. An agent that obeyed it would end it all.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from shlex import quote

from tidelane.host.home import write_private
from tidelane.model.errors import TidelaneError

log = logging.getLogger(__name__)

_CHECK_DATABASE = "Check that the server was started with the right --database."


class WrongCluster(TidelaneError):
    """The server is of another cluster."""


class Membership:
    """Lasts as long as the process, which suits a gateway: its routes last no longer."""

    def __init__(self) -> None:
        self._fingerprint = ""

    @property
    def fingerprint(self) -> str:
        """Empty if any cluster will do."""
        return self._fingerprint

    @property
    def waits(self) -> bool:
        """Whether to go on working, and keep trying, while the server is of another cluster."""
        return bool(self._fingerprint)

    def join(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint

    def refusal(self, offered: str) -> WrongCluster:
        return WrongCluster(
            "the server is of another cluster, so this gateway keeps the routes that it has. "
            f"{_CHECK_DATABASE} To move the gateway to that cluster, restart it."
        )


class NodeMembership(Membership):
    """Lasts as long as the node's state folder."""

    def __init__(self, file: Path, provisioned: bool, has_work: Callable[[], bool]) -> None:
        """A node that a ticket or a pool has `provisioned` may change cluster while it is idle."""
        super().__init__()
        self._file, self._provisioned, self._has_work = file, provisioned, has_work

    @property
    def fingerprint(self) -> str:
        if self._provisioned and not self._has_work():
            return ""
        return self._saved() or self._fingerprint

    @property
    def waits(self) -> bool:
        return self._provisioned or super().waits

    def join(self, fingerprint: str) -> None:
        super().join(fingerprint)
        try:
            if fingerprint != self._saved():
                write_private(self._file, fingerprint.encode())
        except OSError as error:  # A full disk must not end the link.
            log.warning("cannot write %s: %s", self._file, error.strerror)

    def refusal(self, offered: str) -> WrongCluster:
        return WrongCluster(
            "this node belongs to another cluster than the server does, and its work was left "
            f"running. {_CHECK_DATABASE} To move the node to the server's cluster, which ends that "
            f"work, run: echo {offered} > {quote(str(self._file))}"
        )

    def _saved(self) -> str:
        try:
            return "".join(self._file.read_text("ascii", "ignore").split())
        except FileNotFoundError:
            return ""
