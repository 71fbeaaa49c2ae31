"""After a restore, nothing starts until the work that the database has forgotten is gone.

That work may be on any node, and its job is pending again, so a hold on one node would not do.
"""

import asyncio
import time
from collections import Counter

from tidelane.model.changes import Decision
from tidelane.model.events import Event, Measured, SetRestoring
from tidelane.model.protocol import HEARTBEAT_S
from tidelane.model.records import RESTORE_HOLD
from tidelane.model.specs.queue import DEFAULT_MAX_GRACE_NS
from tidelane.model.units import SECOND
from tidelane.server.cluster import Cluster

MIN_WAIT_S = 3.0
"""For the agents of nodes that joined after the backup, which the database does not list."""
MAX_WAIT_S = DEFAULT_MAX_GRACE_NS / SECOND + 30
"""Agents have killed such work by then, and what cannot be killed must not stop the cluster."""
CLEAN_HEARTBEATS = 2
"""An agent that has just started may send its first before it has adopted everything."""


class RestoreHold:
    def __init__(self, cluster: Cluster, first_leader: bool) -> None:
        """A copy of a database takes no leader along, so its first one finds a journal."""
        self._cluster = cluster
        self._clean_heartbeats = Counter[str]()
        restored = first_leader and cluster.journal.position > 0
        if restored:
            cluster.post(SetRestoring(True))
        self._holding = restored or RESTORE_HOLD.id in cluster.state.holds

    def committed(self, events: list[Event], _: Decision) -> None:
        for event in events if self._holding else ():
            if isinstance(event, Measured):
                info = self._cluster.state.node_infos.get(event.node)
                known = info and all(load.allocation in info.allocations for load in event.loads)
                count = self._clean_heartbeats[event.node]
                self._clean_heartbeats[event.node] = count + 1 if known else 0

    async def run(self) -> None:
        began_s = time.monotonic()
        while self._holding:
            await asyncio.sleep(HEARTBEAT_S / 4)
            waited_s = time.monotonic() - began_s
            if RESTORE_HOLD.id not in self._cluster.state.holds:
                self._holding = waited_s < MIN_WAIT_S
            elif waited_s > MAX_WAIT_S or (waited_s > MIN_WAIT_S and self._nodes_are_clean()):
                self._cluster.post(SetRestoring(False))
        await asyncio.Event().wait()

    def _nodes_are_clean(self) -> bool:
        return all(
            node.silent or self._clean_heartbeats[node.id] >= CLEAN_HEARTBEATS
            for node in self._cluster.state.nodes.values()
        )
