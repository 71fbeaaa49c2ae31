"""Sending the notifications that the core holds, until each has arrived or is given up."""

import asyncio
import logging
import time
from collections import defaultdict

from sqlalchemy.exc import SQLAlchemyError

from tidelane.host.daemon import woken
from tidelane.model.changes import Decision
from tidelane.model.errors import TidelaneError
from tidelane.model.events import Event, NotificationDone
from tidelane.model.records import Notification
from tidelane.model.specs.notify import NotifierSpec
from tidelane.model.units import DAY, MINUTE
from tidelane.server.cluster import Cluster
from tidelane.server.notifications.channels import NotDelivered, post_webhook, send_email
from tidelane.server.notifications.destinations import allowed_webhook, notifier_for
from tidelane.store.secrets import Secrets

log = logging.getLogger(__name__)

MAX_RETRY_NS = 5 * MINUTE
GIVE_UP_AFTER_NS = DAY
MAX_SMTP_CONNECTIONS = 2

Sender = tuple[str, bool]
"""An owner, and whether by e-mail. Each has a task, so that a slow webhook delays no other's."""


class Notifications:
    def __init__(self, cluster: Cluster, secrets: Secrets) -> None:
        self._cluster, self._secrets = cluster, secrets
        self._retry_ns: dict[str, int] = {}
        self._busy: set[Sender] = set()
        self._smtp = asyncio.Semaphore(MAX_SMTP_CONNECTIONS)
        self._wake = asyncio.Event()

    def committed(self, _: list[Event], decision: Decision) -> None:
        if any(type(change.after) is Notification for change in decision.changes):
            self._wake.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                for sender, due in self._due().items():
                    self._busy.add(sender)
                    tasks.create_task(self._send_in_order(sender, due))
                await woken(self._wake, 1 if self._retry_ns else None)

    def _due(self) -> dict[Sender, list[Notification]]:
        due, now_ns = defaultdict[Sender, list[Notification]](list), time.time_ns()
        for each in self._cluster.state.table(Notification).values():
            sender = each.owner, bool(each.recipient)
            if sender not in self._busy and self._retry_ns.get(each.id, 0) <= now_ns:
                due[sender].append(each)
        return due

    async def _send_in_order(self, sender: Sender, due: list[Notification]) -> None:
        for notification in due:
            try:
                await self._attempt(notification)
            except (NotDelivered, TidelaneError, SQLAlchemyError) as error:
                log.warning("notification %s will be tried again: %s", notification.id, error)
                waited_ns = time.time_ns() - notification.time_ns
                self._retry_ns[notification.id] = time.time_ns() + min(waited_ns, MAX_RETRY_NS)
            else:
                self._retry_ns.pop(notification.id, None)
        self._busy.discard(sender)
        await asyncio.sleep(0.1)  # Or what has just failed would be due again at once.
        self._wake.set()

    async def _attempt(self, notification: Notification) -> None:
        """Returns once the core has forgotten it."""
        failure = ""
        try:
            await self._deliver(notification)
        except TidelaneError as error:
            failure = str(error).rstrip(".")
        except NotDelivered as error:
            if not error.for_good and time.time_ns() < notification.time_ns + GIVE_UP_AFTER_NS:
                raise
            failure = str(error)
        await self._cluster.ask(NotificationDone(notification.id, failure))

    async def _deliver(self, notification: Notification) -> None:
        state = self._cluster.state
        notifiers = state.declared(NotifierSpec)
        if not notification.recipient:
            given = notification.webhook, notification.webhook_secret
            url = allowed_webhook(notifiers, self._secrets, notification.owner, *given)
            await post_webhook(url, notification)
            return
        notifier, address = notifier_for(notifiers, notification.recipient)
        admin, secret = (
            state.declarations[f"notifier/{notifier.name}"].owner,
            notifier.smtp_password_secret,
        )
        password = self._secrets.reveal(admin, secret) if secret else ""
        async with self._smtp:
            await asyncio.to_thread(send_email, notifier, password, address, notification)
