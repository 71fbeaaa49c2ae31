"""Logins that have begun, while their users are at the identity provider."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Literal

from tidelane.model.errors import Refused
from tidelane.server.auth.relying_party import Attempt

LIFETIME_S = 600
MAX_ATTEMPTS = 10_000

BackTo = int | Literal["dashboard", "screen"]
"""Where the browser takes the code: to a port of its own machine, or else as these say."""


@dataclass(frozen=True)
class PendingLogin:
    provider: str
    back_to: BackTo
    attempt: Attempt = field(default_factory=Attempt)
    handle: str = field(default_factory=secrets.token_urlsafe)
    """Known only to whoever began it. The code is of no use without it."""
    began_s: float = field(default_factory=time.monotonic)


class LoginAttempts:
    def __init__(self) -> None:
        self._by_state: dict[str, PendingLogin] = {}

    def add(self, pending: PendingLogin) -> None:
        self._by_state[pending.attempt.state] = pending
        if len(self._by_state) > MAX_ATTEMPTS:
            del self._by_state[next(iter(self._by_state))]

    def find(self, state: str) -> PendingLogin:
        pending = self._by_state.get(state)
        if pending is None or time.monotonic() - pending.began_s > LIFETIME_S:
            raise Refused("this attempt to log in is spent or too old. Start again.")
        return pending

    def take(self, state: str, handle: str) -> PendingLogin:
        if not secrets.compare_digest(
            self.find(state).handle.encode(), handle.encode(errors="replace")
        ):
            raise Refused("this attempt to log in was begun elsewhere. Start again.")
        return self._by_state.pop(state)
