"""Links to agents: their reports become events, and their nodes' allocations become orders."""

import asyncio

from msgspec.structs import replace

from tidelane.client.membership import WrongCluster
from tidelane.core.queries import declared_pool
from tidelane.host.daemon import race
from tidelane.model.changes import Decision
from tidelane.model.data import CopiesObserved, Copy
from tidelane.model.errors import Forbidden, Refused
from tidelane.model.events import Event, Measured, NodeJoined, NodeSilent, Observed
from tidelane.model.identity import Identity, Role
from tidelane.model.protocol import (
    HEARTBEAT_S,
    Assignment,
    CopiesReport,
    Heartbeat,
    Hello,
    Intercepted,
    LogChunk,
    Orders,
    Report,
)
from tidelane.model.records import RESTORE_HOLD, Allocation, Declaration, Node
from tidelane.model.specs.fields import check_name
from tidelane.model.specs.health_check import HealthCheckSpec
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.states import STAGE_RESOURCES, Goal, Stage
from tidelane.server.cluster import Cluster
from tidelane.server.hosting import Hosting
from tidelane.server.launch.data import CopyOrders
from tidelane.server.launch.launcher import Launcher
from tidelane.server.links.health_checks import SiteChecks
from tidelane.server.links.logs import Logs
from tidelane.server.links.peer import Peer
from tidelane.server.links.replica_barriers import ReplicaBarriers

# Beats are counted by the server's own loop, so a frozen server marks no node as not responding.
MAX_MISSED_BEATS = 10
BEATS_AFTER_HANG_UP = 2


class Agents:
    def __init__(
        self, cluster: Cluster, logs: Logs, launcher: Launcher, hosting: Hosting, copies: CopyOrders
    ) -> None:
        self._copies = copies
        self._cluster, self._logs, self._launcher, self._hosting = cluster, logs, launcher, hosting
        self.peers: dict[str, Peer] = {}
        self._beats_left: dict[str, int] = {}
        self._barriers = ReplicaBarriers()
        self._checks = SiteChecks(cluster)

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
        if hello.work_of_unknown_cluster and node not in self._cluster.state.nodes:
            raise WrongCluster(f"{node} runs work, and this cluster has no such node.")
        await self._cluster.ask(self._joined(hello))
        if earlier := self.peers.get(node):
            earlier.dismiss()
        self.peers[node], self._beats_left[node] = peer, MAX_MISSED_BEATS
        try:
            await race(peer.keep_told(lambda: self._orders(node)), self._listen(peer, node))
        finally:
            if self.peers.get(node) is peer:
                del self.peers[node]
                self._copies.forget(node)
                self._beats_left[node] = BEATS_AFTER_HANG_UP

    async def monitor_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            for node in self._cluster.state.nodes.values():
                if node.silent:
                    self._beats_left.pop(node.id, None)
                else:
                    self._beats_left[node.id] = self._beats_left.get(node.id, MAX_MISSED_BEATS) - 1
                    if self._beats_left[node.id] > 0:
                        continue
                    self._cluster.post(NodeSilent(node.id))
                # Only a Hello clears the mark, and this link's may have come just before it.
                if peer := self.peers.get(node.id):
                    peer.dismiss()

    async def _listen(self, peer: Peer, node: str) -> None:
        while True:
            message = await peer.receive()
            self._beats_left[node] = MAX_MISSED_BEATS
            match message:
                case Report():
                    self._cluster.post(Observed(node, message.statuses))
                    state = self._cluster.state
                    self._resend(self._barriers.reported(state, node, message.statuses))
                case CopiesReport():
                    self._cluster.post(CopiesObserved(node, message.statuses))
                case Heartbeat():
                    self._cluster.post_batched(Measured(node, message.loads, message.devices))
                    self._checks.heard(node, message.health_failure)
                case Hello() if message.node == node:
                    self._cluster.post(self._joined(message))
                case Intercepted():
                    await peer.send(self._hosting.intercepted(node, message))
                case LogChunk():
                    if answer := self._logs.append(node, message):
                        await peer.send(answer)

    def _joined(self, hello: Hello) -> NodeJoined:
        found = replace(hello.hardware, moves_no_data=not hello.moves_data)
        hello = self._hosting.amend(replace(hello, hardware=found))
        return NodeJoined(hello.node, hello.hardware, hello.contact, hello.pool, hello.expires_ns)

    def _orders(self, node: str) -> Orders:
        info = self._cluster.state.node_infos[node]
        assignments = tuple(
            Assignment(
                a.id,
                goal,
                a.order,
                self._launcher.launch(a),
                started=a.stage is not Stage.STARTING,
                cause=a.cause,
                barrier=self._barriers.barrier_of(self._cluster.state, a),
                kill_after_ns=a.kill_after_ns,
                hand_over=a.was_nominated,
                notice=goal is Goal.STOP and self._cluster.state.workloads[a.workload].wants_notice,
            )
            for a in info.allocations.values()
            if (goal := STAGE_RESOURCES[a.stage].goal)
        )
        pool = declared_pool(self._cluster.state, info.node.pool)
        lease_ns = (pool.lease or 0) if pool else 0
        position, held = (
            self._cluster.journal.position,
            RESTORE_HOLD.id in self._cluster.state.holds,
        )
        return Orders(
            position,
            assignments,
            info.node.hardware,
            lease_ns,
            hold_launches=held,
            confirms_logs=True,
            health_checks=self._checks.of(info),
            copies=self._copies.of_node(self._cluster.state, node),
        )

    def committed(self, _: list[Event], decision: Decision) -> None:
        for change in decision.changes:
            record, before, after = change.record, change.before, change.after
            self._resend(self._barriers.changed(self._cluster.state, change))
            if isinstance(record, Allocation):
                if _order_of(before) != _order_of(after) and (peer := self.peers.get(record.node)):
                    peer.stale.set()
            elif isinstance(record, Node) and (peer := self.peers.get(record.id)):
                if after is None:
                    peer.dismiss()
                peer.stale.set()
            elif isinstance(record, Declaration) and isinstance(record.spec, PoolSpec):
                self._resend_leases(record.spec.name)
            elif isinstance(record, Copy):
                self._resend({record.node})
            elif isinstance(record, Declaration) and isinstance(record.spec, HealthCheckSpec):
                self._checks.forget()
                self._resend(set(self.peers))
            elif record == RESTORE_HOLD:
                self._resend(set(self.peers))

    def _resend(self, nodes: set[str]) -> None:
        for node in nodes:
            if peer := self.peers.get(node):
                peer.stale.set()

    def _resend_leases(self, pool: str) -> None:
        for name, peer in self.peers.items():
            if (node := self._cluster.state.nodes.get(name)) and node.pool == pool:
                peer.stale.set()

    def dismiss_all(self) -> None:
        for peer in self.peers.values():
            peer.dismiss()


def _order_of(record: object) -> int | None:
    ordered = isinstance(record, Allocation) and record.stage is not Stage.NOMINATED
    return record.order if ordered and isinstance(record, Allocation) else None
