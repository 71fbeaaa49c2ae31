"""Taking the core's warnings to the notebooks and shells that idle."""

import asyncio

from tidelane.model.changes import Decision, EventReason
from tidelane.model.events import Event, WarningDelivered
from tidelane.model.records import Allocation
from tidelane.server.cluster import Cluster
from tidelane.server.links.node_client import tell


class IdleWarnings:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._deliveries: set[asyncio.Task[None]] = set()

    def committed(self, _: list[Event], decision: Decision) -> None:
        for news in decision.timeline:
            if news.event is EventReason.WARNED:
                for member in self._cluster.state.members(news.workload)[:1]:
                    delivery = asyncio.create_task(self._deliver(member, news.reason))
                    self._deliveries.add(delivery)
                    delivery.add_done_callback(self._deliveries.discard)

    async def _deliver(self, member: Allocation, warning: str) -> None:
        await tell(self._cluster.state, member, warning)
        self._cluster.post(WarningDelivered(member.workload))
