"""What a gateway's callers have used, on its way to the server."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tidelane.gateway.rate_limits import RateLimits, add
from tidelane.host.daemon import race, woken
from tidelane.model.protocol import Message, Spending, Spent, Usage, UsageRow, UsageStored
from tidelane.model.units import MINUTE

PERIOD_NS = 15 * MINUTE
"""Midnight is on a quarter hour in every time zone, so each count falls on its own day."""
REPORT_EVERY_S = 1.0
MIN_SPENT_GAP_S = 0.01

Send = Callable[[Message], Awaitable[None]]


class Account(NamedTuple):
    user: str
    key: str
    service: str
    model: str


class TokenCount(NamedTuple):
    input_tokens: int
    output_tokens: int
    estimated: bool


class UsageReporter:
    """Counts are kept until the server has stored them, so an outage loses and doubles none."""

    def __init__(self, limits: RateLimits) -> None:
        self._limits = limits
        self._source, self._sequence = secrets.token_hex(8), 0
        self._rows: dict[tuple[int, Account], UsageRow] = {}
        self._unconfirmed: Usage | None = None
        self._spent: dict[str, Spending] = {}
        self._has_spent, self._report_now = asyncio.Event(), asyncio.Event()
        self._confirmed = asyncio.Event()

    def spend(self, digest: str, amount: Spending) -> None:
        """Charge a key's limits, here at once and at the other gateways within moments."""
        key = self._limits.keys.get(digest)
        if key and ((key.rpm and amount.requests) or (key.tpm and amount.tokens)):
            self._limits.spend(digest, amount)
            add(self._spent.setdefault(digest, Spending()), amount)
            self._has_spent.set()

    def count(self, account: Account, tokens: TokenCount) -> None:
        period_ns = time.time_ns() // PERIOD_NS * PERIOD_NS
        if (row := self._rows.get((period_ns, account))) is None:
            row = self._rows[period_ns, account] = UsageRow(period_ns, *account)
        row.requests += 1
        row.input_tokens += tokens.input_tokens
        row.output_tokens += tokens.output_tokens
        row.estimated_requests += tokens.estimated

    def heard(self, message: Message) -> None:
        if isinstance(message, Spent):
            self._limits.hear(message)
        elif isinstance(message, UsageStored) and message.sequence == self._sequence:
            self._unconfirmed = None
            self._confirmed.set()

    async def talk(self, send: Send) -> None:
        """Runs for as long as one link to the server lasts."""
        await race(self._share_spending(send), self._report_counts(send))

    async def flush(self) -> None:
        """Returns once the server has stored every count. It needs `talk` to be running."""
        while self._rows or self._unconfirmed:
            self._report_now.set()
            await woken(self._confirmed)

    async def _share_spending(self, send: Send) -> None:
        # What was spent during an outage has partly drained, so the levels go in its place.
        self._spent = {}
        await send(self._limits.totals())
        while True:
            await woken(self._has_spent)
            spent, self._spent = self._spent, {}
            await send(Spent(spent))
            await asyncio.sleep(MIN_SPENT_GAP_S)

    async def _report_counts(self, send: Send) -> None:
        while True:
            if self._rows and not self._unconfirmed:
                self._sequence += 1
                self._unconfirmed = Usage(self._source, self._sequence, (*self._rows.values(),))
                self._rows = {}
            if self._unconfirmed:
                await send(self._unconfirmed)
            await woken(self._report_now, REPORT_EVERY_S)
