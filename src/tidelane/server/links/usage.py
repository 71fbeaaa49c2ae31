"""What gateways report of their callers: token counts to store, and spending to pass on."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, field

from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from tidelane.gateway.rate_limits import RateLimits, add
from tidelane.host.daemon import woken
from tidelane.model.protocol import Message, Spending, Spent, Usage, UsageStored
from tidelane.server.cluster import Cluster
from tidelane.server.links.peer import Peer
from tidelane.store.api_keys import ApiKeys
from tidelane.store.database import cause_of
from tidelane.store.token_usage import add_usage

log = logging.getLogger(__name__)


@dataclass
class _Outbox:
    """Spending adds up here, so a slow gateway has no queue building up."""

    spent: dict[str, Spending] = field(default_factory=dict)
    filled: asyncio.Event = field(default_factory=asyncio.Event)


class CallerUsage:
    def __init__(self, cluster: Cluster, database: Engine) -> None:
        self._cluster, self._database = cluster, database
        self.keys = ApiKeys(database)
        self.tokens: Counter[tuple[str, str, str]] = Counter()
        """Since this server began to lead: by service, model, and "input" or "output"."""
        self._limits = RateLimits()
        """A copy of the gateways' buckets, from which a new gateway starts."""
        self._limits.set_keys(self.keys.by_digest)
        self._outboxes: dict[Peer, _Outbox] = {}

    def keys_changed(self) -> None:
        self._limits.set_keys(self.keys.by_digest)

    async def keep_told(self, peer: Peer) -> None:
        """Tell one gateway what the others spend, for as long as it is linked."""
        outbox = self._outboxes[peer] = _Outbox()
        try:
            await peer.send(self._limits.totals())
            while True:
                await woken(outbox.filled)
                spent, outbox.spent = outbox.spent, {}
                await peer.send(Spent(spent))
        finally:
            del self._outboxes[peer]

    async def heard(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Spent):
            self._limits.hear(message)
            if not message.total:
                self._pass_on(message, peer)
        elif isinstance(message, Usage) and self._store(message):
            await peer.send(UsageStored(message.sequence))

    def _pass_on(self, spent: Spent, sender: Peer) -> None:
        for peer, outbox in self._outboxes.items():
            if peer is not sender:
                for digest, amount in spent.by_digest.items():
                    add(outbox.spent.setdefault(digest, Spending()), amount)
                outbox.filled.set()

    def _store(self, usage: Usage) -> bool:
        """False if it must be sent again."""
        state = self._cluster.state
        services = (state.workloads[id_] for id_ in state.services)
        queues = {f"{service.owner}/{service.name}": service.spec.queue for service in services}
        try:
            is_new = add_usage(self._database, usage, queues)
        except SQLAlchemyError as error:
            log.warning("cannot store token counts, so the gateway keeps them: %s", cause_of(error))
            return False
        for row in usage.rows if is_new else ():
            self.tokens[row.service, row.model, "input"] += row.input_tokens
            self.tokens[row.service, row.model, "output"] += row.output_tokens
        return True
