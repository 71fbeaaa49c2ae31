"""The server as a provider that runs the work itself sees it."""

from typing import Any

from msgspec.structs import replace

from tidelane.core.queries import ClusterState
from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.model.hosting import within
from tidelane.model.identity import Identity
from tidelane.model.protocol import Hello, Intercepted, Launch, Peers
from tidelane.model.records import Allocation
from tidelane.pools.hosting import HostingProvider
from tidelane.server.cluster import Cluster
from tidelane.server.launch.launcher import Launcher
from tidelane.server.submission import Submitter


class Hosting:
    def __init__(self, cluster: Cluster, launcher: Launcher, submitter: Submitter) -> None:
        self._cluster, self._launcher, self._submitter = cluster, launcher, submitter
        self.hosts: dict[str, HostingProvider] = {}

    @property
    def state(self) -> ClusterState:
        return self._cluster.state

    def post(self, event: Event) -> None:
        self._cluster.post(event)

    def launch(self, allocation: Allocation) -> Launch:
        return self._launcher.launch(allocation)

    async def submit(
        self,
        caller: Identity,
        spec: dict[str, Any],
        key: str,
        pod: dict[str, Any] | None,
        number: int,
    ) -> str:
        pods = [pod] if pod else []
        applied = await self._submitter.submit(
            caller, [spec], key=key, always_new=True, pods=pods, number=number
        )
        return applied[0].id or ""

    def committed(self, _: list[Event], decision: Decision) -> None:
        for host in self.hosts.values():
            host.committed(decision)

    def intercepted(self, node: str, message: Intercepted) -> Peers:
        host = self.hosts.get(self.state.nodes[node].pool) if node in self.state.nodes else None
        return host.intercepted(node, message) if host else Peers({})

    def amend(self, hello: Hello) -> Hello:
        """Until the provider has answered, what it last said holds."""
        if not (host := self.hosts.get(hello.pool)):
            return hello
        known = self.state.nodes.get(hello.node)
        left = host.left_of(hello.node) or (known.found if known else None)
        return replace(hello, hardware=within(hello.hardware, left)) if left else hello
