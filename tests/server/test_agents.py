"""Links to agents, in orders of events that real processes meet too seldom to test."""

import asyncio

import msgspec

from tidelane.model.events import NodeSilent
from tidelane.model.hardware import Hardware
from tidelane.model.identity import Identity, Role
from tidelane.model.protocol import Heartbeat, Hello, Report
from tidelane.model.reports import Contact
from tidelane.server.cluster import Cluster
from tidelane.server.hosting import Hosting
from tidelane.server.launch.data import CopyOrders
from tidelane.server.launch.launcher import Launcher
from tidelane.server.links import agents
from tidelane.server.links.logs import Logs
from tidelane.server.links.peer import Peer
from tidelane.store.database import open_database
from tidelane.store.journal import Journal

BEAT_S = 0.01


class HealthyAgent:
    """The socket of an agent that says hello, and then never misses a beat."""

    def __init__(self):
        self._next = Hello("a", Hardware(), Contact("first"))
        self.greeted = asyncio.Event()

    async def receive_bytes(self):
        if self.greeted.is_set():
            await asyncio.sleep(BEAT_S / 2)
        self.greeted.set()
        message, self._next = self._next, Heartbeat()
        return msgspec.msgpack.encode(message)

    async def send_bytes(self, _):
        pass


def test_an_agent_that_joins_as_its_node_is_marked_not_responding_must_join_again(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(agents, "HEARTBEAT_S", BEAT_S)
    database = open_database(f"sqlite:///{tmp_path}/tidelane.db")

    async def scenario():
        cluster = Cluster(Journal(database))
        logs, socket = Logs(cluster, tmp_path, lambda chunk: chunk.data), HealthyAgent()
        launcher = Launcher(cluster, [])
        hosting = Hosting(cluster, launcher, None)
        links = agents.Agents(cluster, logs, launcher, hosting, CopyOrders(None))
        cluster.listeners.append(links.committed)
        peer = Peer(socket, Hello | Heartbeat | Report)
        async with asyncio.TaskGroup() as group, asyncio.timeout(10):
            link = group.create_task(links.talk(peer, Identity("a", Role.AGENT)))
            await socket.greeted.wait()
            cluster.post(NodeSilent("a"))  # Its hello is not yet committed.
            tasks = [group.create_task(run()) for run in (cluster.run, links.monitor_heartbeats)]
            await link
            for task in tasks:
                task.cancel()
        return peer

    assert asyncio.run(scenario()).dismissed
    database.dispose()
