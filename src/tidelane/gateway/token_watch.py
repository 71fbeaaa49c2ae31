"""Ending an exchange when the token that began it expires or is revoked."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from tidelane.gateway.messages import Refusal
from tidelane.model.protocol import Pass
from tidelane.model.units import NEVER, SECOND


class TokenWatch:
    def __init__(self) -> None:
        self._passes: Mapping[str, Pass] = {}
        self._tokens: dict[asyncio.Timeout, str] = {}

    def update(self, passes: Mapping[str, Pass]) -> None:
        self._passes = passes
        for deadline, token in self._tokens.items():
            if not deadline.expired():
                deadline.reschedule(self._end_of(token))

    @asynccontextmanager
    async def while_valid(self, token: str) -> AsyncIterator[None]:
        """`token` is a digest. When it lapses the block is cancelled, and `Refusal` is raised."""
        deadline = asyncio.timeout_at(self._end_of(token))
        self._tokens[deadline] = token
        try:
            async with deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            challenge = {"WWW-Authenticate": "Bearer"}
            raise Refusal(401, "the token is no longer valid.", challenge) from None
        finally:
            del self._tokens[deadline]

    def _end_of(self, token: str) -> float | None:
        """By the event loop's clock."""
        expires_ns = holder.expires_ns if (holder := self._passes.get(token)) else 0
        if expires_ns == NEVER:
            return None
        return asyncio.get_running_loop().time() + (expires_ns - time.time_ns()) / SECOND
