"""The ledger of a running server."""

import asyncio
import logging
import time

from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from tidelane.model.changes import Decision
from tidelane.model.events import Event, Measured
from tidelane.model.units import MINUTE, SECOND
from tidelane.server.context import Context
from tidelane.store.database import cause_of
from tidelane.store.ledger import Ledger, Snapshot

log = logging.getLogger(__name__)

SETTLE_EVERY_NS = 15 * MINUTE
"""Midnight is on a quarter hour in every time zone, so a pause is refunded on its own day."""


class Billing:
    def __init__(self, server: Context) -> None:
        self._server, cluster = server, server.cluster
        self._ledger = Ledger(server.database)
        self._ledger.settle(server.state, time.time_ns(), everything=True)
        cluster.journal.projections.append(self._project)
        cluster.listeners.append(self._committed)
        cluster.on_reload.append(self._ledger.load)

    @property
    def currency(self) -> str:
        return self._ledger.prices.currency

    def snapshot(self) -> Snapshot:
        return self._ledger.snapshot(max(time.time_ns(), self._server.state.now))

    def price_of(self, node: str, tier: str | None = None) -> int:
        """Micros per GPU-hour on a node just now: their cost or, with a tier, what that pays."""
        meter = self._ledger.meters.get(node)
        if not (meter and meter.picture.holdings):
            return 0
        gpus = meter.picture.holdings[0].account
        return self._ledger.prices.at(time.time_ns(), gpus, tier) or 0

    async def keep_settled(self) -> None:
        while True:
            due_ns = (time.time_ns() // SETTLE_EVERY_NS + 1) * SETTLE_EVERY_NS
            await asyncio.sleep((due_ns - time.time_ns()) / SECOND + 0.01)
            try:
                self._ledger.settle(self._server.state, min(due_ns, time.time_ns()))
            except SQLAlchemyError as error:
                log.warning("cannot write refunds to the ledger: %s", cause_of(error))

    def _project(self, connection: Connection, _: int, decision: Decision) -> None:
        self._ledger.project(connection, self._server.state, decision)

    def _committed(self, events: list[Event], _: Decision) -> None:
        for event in events:
            if isinstance(event, Measured):
                self._ledger.count_pauses(event)
