"""The ledger of a running server."""

import asyncio
import logging
import time

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import SQLAlchemyError

from tidelane.accounting.timesheet import Resource
from tidelane.model.changes import Decision
from tidelane.model.events import Event, Measured
from tidelane.model.units import MINUTE, SECOND
from tidelane.server.cluster import Cluster
from tidelane.store.database import cause_of
from tidelane.store.ledger import Ledger, Snapshot

log = logging.getLogger(__name__)

SETTLE_EVERY_NS = 15 * MINUTE
"""Midnight is on a quarter hour in every time zone, so a pause is refunded on its own day."""


class Billing:
    def __init__(self, cluster: Cluster, database: Engine) -> None:
        self._cluster = cluster
        self._ledger = Ledger(database)
        self._ledger.settle(cluster.state, time.time_ns(), everything=True)

    @property
    def currency(self) -> str:
        return self._ledger.prices.currency

    def snapshot(self) -> Snapshot:
        return self._ledger.snapshot(max(time.time_ns(), self._cluster.state.now))

    def price_of(self, node: str, tier: str | None = None, resource: Resource = "gpu") -> int:
        """Micros per hour of one unit on a node: its cost or, with a tier, what that pays."""
        meter = self._ledger.meters.get(node)
        for holding in meter.picture.holdings if meter else ():
            if holding.account.resource == resource:
                return self._ledger.prices.at(time.time_ns(), holding.account, tier) or 0
        return 0

    async def run(self) -> None:
        while True:
            due_ns = (time.time_ns() // SETTLE_EVERY_NS + 1) * SETTLE_EVERY_NS
            await asyncio.sleep((due_ns - time.time_ns()) / SECOND + 0.01)
            try:
                self._ledger.settle(self._cluster.state, min(due_ns, time.time_ns()))
            except SQLAlchemyError as error:
                log.warning("cannot write refunds to the ledger: %s", cause_of(error))

    def reload(self) -> None:
        self._ledger.load()

    def project(self, connection: Connection, _: int, decision: Decision) -> None:
        self._ledger.project(connection, self._cluster.state, decision)

    def committed(self, events: list[Event], _: Decision) -> None:
        for event in events:
            if isinstance(event, Measured):
                self._ledger.count_pauses(event)
