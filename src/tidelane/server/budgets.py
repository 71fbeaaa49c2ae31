"""Keeping budgets: reckoning them, telling the core, and sending their warnings."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

import aiohttp
from sqlalchemy.exc import SQLAlchemyError

from tidelane.accounting.budgets import BudgetCalculator, BudgetStatus, budgets_of, consequences
from tidelane.host.daemon import race, woken
from tidelane.model.changes import Decision
from tidelane.model.errors import TidelaneError
from tidelane.model.events import Event
from tidelane.model.identity import SERVER
from tidelane.model.records import Declaration
from tidelane.model.specs.money import BudgetSpec
from tidelane.model.team_views import BudgetView
from tidelane.model.units import DAY, SECOND
from tidelane.server.auth.audit import note
from tidelane.server.billing import Billing
from tidelane.server.context import Context
from tidelane.server.launch.secrets import Vault
from tidelane.store.alerts import Alerts
from tidelane.store.database import cause_of

log = logging.getLogger(__name__)

RECKON_EVERY_S = 5.0
MAX_RETRY_S = 300.0
GIVE_UP_AFTER_NS = DAY


class Budgets:
    def __init__(self, server: Context) -> None:
        self._server, self._billing = server, server.part(Billing)
        self._reckoner, self._alerts = BudgetCalculator(), Alerts(server.database)
        self._turn = asyncio.Lock()
        self._declared, self._alerted = asyncio.Event(), asyncio.Event()
        self.views: list[BudgetView] = []
        server.cluster.listeners.append(self._committed)

    async def keep(self) -> None:
        await race(_repeat(self.reckon, self._declared), _repeat(self._deliver, self._alerted))

    async def reckon(self) -> float:
        """Returns how soon to do it again."""
        async with self._turn:
            budgets, standings = budgets_of(self._server.state), list[BudgetStatus]()
            if budgets:
                books = self._billing.snapshot()
                standings = await asyncio.to_thread(self._reckoner.standings, budgets, books)
            if budgets != budgets_of(self._server.state):
                return 0
            self.views = [standing.view for standing in standings]
            events = consequences(standings, self._server.state)
            await asyncio.gather(*map(self._server.cluster.ask, events))
            for standing in standings:
                self._warn(standing)
        turns_ns = [s.end_ns if s.exhausted else min(s.runs_out_ns, s.end_ns) for s in standings]
        return min([RECKON_EVERY_S, *((at_ns - time.time_ns()) / SECOND for at_ns in turns_ns)])

    def _warn(self, standing: BudgetStatus) -> None:
        """Once for each threshold in a period, and anew if the limit is changed."""
        view, percent = standing.view, standing.percent_passed
        id_ = f"{view.name} {view.period_start} {view.limit} {view.unit} {percent}"
        if not percent or id_ in self._alerts.given:
            return
        text = f"Budget {view.name} is at {percent}%: {view.spent:g} of {view.limit:g} {view.unit}."
        if view.exhausted_by:
            text += f" At this pace it runs out at {view.exhausted_by}."
        message = {"id": id_, "text": text, "percent": percent, "budget": asdict(view)}
        self._alerts.add(id_, time.time_ns(), message)
        note(self._server, SERVER, "reckon", [(f"budget/{view.name}", view.state, text)])
        self._alerted.set()

    async def _deliver(self) -> float:
        """The longer a warning has waited, the longer until the next try."""
        again_s = MAX_RETRY_S
        for id_, (since_ns, message) in list(self._alerts.waiting.items()):
            name = message["budget"]["name"]
            if trouble := await self._post(name, message):
                log.warning("the webhook of budget %s failed: %s", name, trouble)
            if trouble and (waited_ns := time.time_ns() - since_ns) < GIVE_UP_AFTER_NS:
                again_s = min(again_s, 1 + waited_ns / SECOND)
            else:
                self._alerts.close(id_)
        return again_s

    async def _post(self, budget: str, message: dict[str, Any]) -> str:
        """Returns what went wrong, in words that do not give the URL away."""
        declared = self._server.state.declarations.get(f"budget/{budget}")
        if not (declared and isinstance(spec := declared.spec, BudgetSpec)):
            return ""
        try:
            url = spec.webhook
            if spec.webhook_secret:
                url = self._server.part(Vault).secrets.reveal(declared.owner, spec.webhook_secret)
            if url is None:
                return ""
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session,
                session.post(url.strip(), json=message, allow_redirects=False) as answer,
            ):
                return "" if answer.status < 300 else f"it answered with status {answer.status}"
        except TidelaneError as error:
            return str(error)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return type(error).__name__

    def _committed(self, _: list[Event], decision: Decision) -> None:
        if any(isinstance(change.record, Declaration) for change in decision.changes):
            self._declared.set()


async def _repeat(work: Callable[[], Awaitable[float]], wake: asyncio.Event) -> None:
    while True:
        try:
            again_s = await work()
        except (SQLAlchemyError, TidelaneError) as error:
            cause = cause_of(error) if isinstance(error, SQLAlchemyError) else error
            log.warning("cannot keep budgets just now: %s", cause)
            again_s = RECKON_EVERY_S
        await woken(wake, max(again_s, 0.05))
