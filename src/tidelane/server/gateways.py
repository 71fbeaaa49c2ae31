"""Links to gateways: they get routes, and report demand."""

from itertools import count

from tidelane.core.status import ready_replicas
from tidelane.host.daemon import race
from tidelane.model.changes import Decision
from tidelane.model.errors import Forbidden
from tidelane.model.events import DemandSeen, Event
from tidelane.model.identity import PEOPLE, Identity, Role
from tidelane.model.protocol import Endpoint, GatewayHello, Pass, Route, Routes, Traffic
from tidelane.model.records import Allocation, Node, Workload
from tidelane.server.cluster import Cluster
from tidelane.server.peer import Peer
from tidelane.store.tokens import Tokens


def prefix_of(workload: Workload) -> str:
    return f"/{workload.owner}/{workload.name}"


class Gateways:
    def __init__(self, cluster: Cluster, tokens: Tokens) -> None:
        self._cluster, self._tokens = cluster, tokens
        self._urls: dict[Peer, str] = {}
        self._numbers = count()
        self.url: str | None = None
        """That of the gateway which has been linked longest, or else of the last one seen."""
        cluster.listeners.append(self._committed)

    def refresh(self) -> None:
        for peer in self._urls:
            peer.stale.set()

    async def talk(self, peer: Peer, caller: Identity) -> None:
        hello = await peer.receive()
        if not (isinstance(hello, GatewayHello) and caller.role in (Role.ADMIN, Role.GATEWAY)):
            raise Forbidden("a gateway needs a token with the role gateway or admin.")
        self._urls[peer] = hello.url
        self.url = next(iter(self._urls.values()))
        source = f"gateway {next(self._numbers)}"
        try:
            await race(peer.keep_told(self._routes), self._listen(peer, source))
        finally:
            del self._urls[peer]
            self.url = next(iter(self._urls.values()), self.url)
            self._cluster.post(DemandSeen(source, ()))

    async def _listen(self, peer: Peer, source: str) -> None:
        while True:
            if isinstance(message := await peer.receive(), Traffic):
                self._cluster.post(DemandSeen(source, message.demands))

    def _routes(self) -> Routes:
        state = self._cluster.state
        passes = {
            digest: Pass(token.identity.user, token.identity.admin, token.expires_ns)
            for digest, token in (self._tokens.by_digest | self._tokens.vouched).items()
            if token.identity.role in PEOPLE
        }
        return Routes(tuple(self._route(state.workloads[id_]) for id_ in state.services), passes)

    def _route(self, workload: Workload) -> Route:
        state, spec = self._cluster.state, workload.service
        replicas = sorted(ready_replicas(state, workload.id), key=lambda r: (-r.version, r.rank))
        contacts = {replica.id: state.nodes[replica.node].contact for replica in replicas}
        endpoints = tuple(Endpoint(id_, c.proxy_url, c.proxy_key) for id_, c in contacts.items())
        prefix = prefix_of(workload)
        return Route(
            workload.id, prefix, endpoints, spec.concurrency, spec.queue_timeout, spec.auth
        )

    def _committed(self, _: list[Event], decision: Decision) -> None:
        services = self._cluster.state.services
        for change in decision.changes:
            record = change.record
            if (
                isinstance(record, Node)
                or (isinstance(record, Workload) and record.is_service)
                or (isinstance(record, Allocation) and record.workload in services)
            ):
                self.refresh()
                return
