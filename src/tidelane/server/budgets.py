"""Enforcing budgets: working out what is spent, telling the core, and sending warnings."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from typing import Any

import aiohttp
from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from tidelane.accounting.budgets import (
    Budget,
    BudgetCalculator,
    BudgetStatus,
    budgets_of,
    consequences,
)
from tidelane.host.daemon import race, woken
from tidelane.host.outbound import session_for
from tidelane.model.changes import Decision
from tidelane.model.errors import TidelaneError
from tidelane.model.events import Event
from tidelane.model.identity import SERVER
from tidelane.model.records import Declaration
from tidelane.model.specs.money import BudgetSpec
from tidelane.model.team_views import BudgetView
from tidelane.model.units import DAY, SECOND
from tidelane.server.auth.audit import AuditItem, AuditLog
from tidelane.server.billing import Billing
from tidelane.server.cluster import Cluster
from tidelane.store.alerts import Alerts
from tidelane.store.database import cause_of
from tidelane.store.secrets import Secrets

log = logging.getLogger(__name__)

ENFORCE_EVERY_S = 5.0
MAX_RETRY_S = 300.0
GIVE_UP_AFTER_NS = DAY


class Budgets:
    def __init__(
        self,
        cluster: Cluster,
        database: Engine,
        billing: Billing,
        secrets: Secrets,
        audit: AuditLog,
    ) -> None:
        self._cluster, self._billing, self._secrets, self._audit = cluster, billing, secrets, audit
        self._calculator, self._alerts = BudgetCalculator(), Alerts(database)
        self._lock = asyncio.Lock()
        self._declared, self._alerted = asyncio.Event(), asyncio.Event()
        self.views: list[BudgetView] = []
        """As of the last time that they were enforced."""

    async def run(self) -> None:
        await race(_repeat(self._enforce, self._declared), _repeat(self._deliver, self._alerted))

    async def current_views(self) -> list[BudgetView]:
        async with self._lock:
            return [each.view for each in await self._statuses(budgets_of(self._cluster.state))]

    async def _statuses(self, budgets: Sequence[Budget]) -> list[BudgetStatus]:
        if not budgets:
            return []
        books = self._billing.snapshot()
        return await asyncio.to_thread(self._calculator.statuses, budgets, books)

    async def _enforce(self) -> float:
        """Returns how soon to do it again."""
        async with self._lock:
            budgets = budgets_of(self._cluster.state)
            statuses = await self._statuses(budgets)
            if budgets != budgets_of(self._cluster.state):
                return 0
            self.views = [status.view for status in statuses]
            events = consequences(statuses, self._cluster.state)
            await asyncio.gather(*map(self._cluster.ask, events))
            for status in statuses:
                self._warn(status)
        turns_ns = [s.end_ns if s.exhausted else min(s.runs_out_ns, s.end_ns) for s in statuses]
        return min([ENFORCE_EVERY_S, *((at_ns - time.time_ns()) / SECOND for at_ns in turns_ns)])

    def _warn(self, status: BudgetStatus) -> None:
        """Once for each threshold in a period, and anew if the limit is changed."""
        view, percent = status.view, status.percent_passed
        id_ = f"{view.name} {view.period_start} {view.limit} {view.unit} {percent}"
        if not percent or id_ in self._alerts.given:
            return
        text = f"Budget {view.name} is at {percent}%: {view.spent:g} of {view.limit:g} {view.unit}."
        if view.exhausted_by:
            text += f" At this pace it runs out at {view.exhausted_by}."
        message = {"id": id_, "text": text, "percent": percent, "budget": asdict(view)}
        self._alerts.add(id_, time.time_ns(), message)
        self._audit.note(SERVER, "reckon", [AuditItem(f"budget/{view.name}", view.state, text)])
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
        declared = self._cluster.state.declarations.get(f"budget/{budget}")
        if not (declared and isinstance(spec := declared.spec, BudgetSpec)):
            return ""
        try:
            url = spec.webhook
            if spec.webhook_secret:
                url = self._secrets.reveal(declared.owner, spec.webhook_secret)
            if url is None:
                return ""
            async with (
                session_for(url.strip(), timeout_s=10) as session,
                session.post(url.strip(), json=message, allow_redirects=False) as answer,
            ):
                return "" if answer.status < 300 else f"it answered with status {answer.status}"
        except TidelaneError as error:
            return str(error)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return type(error).__name__

    def committed(self, _: list[Event], decision: Decision) -> None:
        if any(isinstance(change.record, Declaration) for change in decision.changes):
            self._declared.set()


async def _repeat(work: Callable[[], Awaitable[float]], wake: asyncio.Event) -> None:
    while True:
        try:
            again_s = await work()
        except (SQLAlchemyError, TidelaneError) as error:
            cause = cause_of(error) if isinstance(error, SQLAlchemyError) else error
            log.warning("cannot keep budgets just now: %s", cause)
            again_s = ENFORCE_EVERY_S
        await woken(wake, max(again_s, 0.05))
