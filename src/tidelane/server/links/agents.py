"""Links to agents: their reports become events, and their nodes' allocations become orders."""

import asyncio
from collections.abc import Callable

from tidelane.host.daemon import race
from tidelane.model.changes import Decision
from tidelane.model.errors import Forbidden, Refused
from tidelane.model.events import Event, Measured, NodeJoined, NodeSilent, Observed
from tidelane.model.identity import Identity, Role
from tidelane.model.protocol import (
    HEARTBEAT_S,
    Assignment,
    Heartbeat,
    Hello,
    Launch,
    LogChunk,
    LogsWanted,
    Orders,
    Report,
)
from tidelane.model.records import Allocation, Node
from tidelane.model.specs.fields import check_name
from tidelane.model.states import STAGE_RESOURCES, Stage
from tidelane.server.cluster import Cluster
from tidelane.server.launch.environment import launch_of
from tidelane.server.links.logs import Logs
from tidelane.server.links.peer import Peer

# Silence is counted in beats of the server's own loop, so its being frozen condemns no node.
BEATS_OF_SILENCE = 10
BEATS_AFTER_HANG_UP = 2


class Agents:
    def __init__(self, cluster: Cluster, logs: Logs) -> None:
        self._cluster, self._logs = cluster, logs
        self.peers: dict[str, Peer] = {}
        self.launch_hooks: list[Callable[[Allocation, Launch], Launch]] = []
        """Each may add to a launch what the journal must not hold, such as secrets."""
        self.hello_hooks: list[Callable[[Hello], Hello]] = []
        """Each may add what a pool knows of a node and its agent cannot."""
        self.lease_of: Callable[[Node], int] = lambda _: 0
        self._beats_left: dict[str, int] = {}
        self._launches: dict[str, Launch] = {}
        cluster.listeners.append(self._committed)
        cluster.on_reload.append(self._dismiss_all)

    async def talk(self, peer: Peer, caller: Identity) -> None:
        hello = await peer.receive()
        if not isinstance(hello, Hello):
            raise Forbidden("an agent must begin by saying who it is.")
        node = hello.node
        if not (caller.admin or (caller.role is Role.AGENT and caller.user == node)):
            raise Forbidden(
                f"this token does not speak for the node {node}. Make one with "
                f'"tidelane token create --user {node} --role agent".'
            )
        try:
            check_name(node)
        except ValueError as error:
            raise Refused(str(error)) from None
        await self._cluster.ask(self._joined(hello))
        if earlier := self.peers.get(node):
            earlier.dismiss()
        self.peers[node], self._beats_left[node] = peer, BEATS_OF_SILENCE
        try:
            await race(peer.keep_told(lambda: self._orders(node)), self._listen(peer, node))
        finally:
            if self.peers.get(node) is peer:
                del self.peers[node]
                self._beats_left[node] = BEATS_AFTER_HANG_UP

    async def watch_for_silence(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            for node in self._cluster.state.nodes.values():
                if node.silent:
                    self._beats_left.pop(node.id, None)
                else:
                    self._beats_left[node.id] = self._beats_left.get(node.id, BEATS_OF_SILENCE) - 1
                    if self._beats_left[node.id] > 0:
                        continue
                    self._cluster.post(NodeSilent(node.id))
                # Only a Hello ends silence, and this link's may have come just before it began.
                if peer := self.peers.get(node.id):
                    peer.dismiss()

    async def _listen(self, peer: Peer, node: str) -> None:
        while True:
            message = await peer.receive()
            self._beats_left[node] = BEATS_OF_SILENCE
            match message:
                case Report():
                    self._cluster.post(Observed(node, message.statuses))
                case Heartbeat():
                    self._cluster.post_batched(Measured(node, message.loads, message.devices))
                case Hello() if message.node == node:
                    self._cluster.post(self._joined(message))
                case LogChunk():
                    if (end := self._logs.append(node, message)) is not None:
                        await peer.send(LogsWanted(message.allocation, end))

    def _joined(self, hello: Hello) -> NodeJoined:
        for hook in self.hello_hooks:
            hello = hook(hello)
        return NodeJoined(hello.node, hello.hardware, hello.contact, hello.pool, hello.expires_ns)

    def _orders(self, node: str) -> Orders:
        info = self._cluster.state.node_infos[node]
        assignments = tuple(
            Assignment(a.id, goal, a.order, self.launch(a), a.stage is not Stage.STARTING, a.cause)
            for a in info.allocations.values()
            if (goal := STAGE_RESOURCES[a.stage].goal)
        )
        position = self._cluster.journal.position
        return Orders(position, assignments, info.node.hardware, self.lease_of(info.node))

    def launch(self, allocation: Allocation) -> Launch:
        if allocation.id not in self._launches:
            launch = launch_of(self._cluster.state, allocation)
            for hook in self.launch_hooks:
                launch = hook(allocation, launch)
            self._launches[allocation.id] = launch
        return self._launches[allocation.id]

    def _committed(self, _: list[Event], decision: Decision) -> None:
        for change in decision.changes:
            record, before, after = change.record, change.before, change.after
            if isinstance(record, Allocation):
                if after is None:
                    self._launches.pop(record.id, None)
                if _order_of(before) != _order_of(after) and (peer := self.peers.get(record.node)):
                    peer.stale.set()
            elif isinstance(record, Node) and (peer := self.peers.get(record.id)):
                if after is None:
                    peer.dismiss()
                peer.stale.set()

    def _dismiss_all(self) -> None:
        for peer in self.peers.values():
            peer.dismiss()


def _order_of(record: object) -> int | None:
    ordered = isinstance(record, Allocation) and record.stage is not Stage.NOMINATED
    return record.order if ordered and isinstance(record, Allocation) else None
