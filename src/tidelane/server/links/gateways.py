"""Links to gateways: they get routes, and report demand."""

import time
from itertools import count

from tidelane.core.queries import ClusterState, ready_replicas, traffic_weights
from tidelane.host.daemon import race
from tidelane.model.changes import Decision
from tidelane.model.errors import Forbidden
from tidelane.model.events import DemandSeen, Event
from tidelane.model.hosting import is_adopted
from tidelane.model.identity import PEOPLE, Identity, Role, digest
from tidelane.model.protocol import Endpoint, GatewayHello, Pass, Route, Routes, Traffic
from tidelane.model.records import Allocation, Node, Workload
from tidelane.model.states import STAGE_RESOURCES, Stage
from tidelane.server.cluster import Cluster
from tidelane.server.links.peer import Peer
from tidelane.server.links.usage import CallerUsage
from tidelane.store.tokens import Token, Tokens

ACTIVE_S = 60
"""How long after its last request for a service a gateway counts as one that serves it."""


def is_routed(workload: Workload) -> bool:
    if workload.is_service and is_adopted(workload.spec):
        return False  # Its Service and its network policies say who may call it.
    return workload.finished_ns is None and (workload.is_service or bool(workload.job.port))


def prefix_of(workload: Workload) -> str:
    """A user may have many jobs of one name, but only one service."""
    return f"/{workload.owner}/{workload.name if workload.is_service else workload.id}"


def endpoint_of(state: ClusterState, allocation: Allocation) -> Endpoint:
    contact = state.nodes[allocation.node].contact
    return Endpoint(
        allocation.id,
        contact.proxy_url,
        digest(contact.proxy_key),
        revision=allocation.version,
        shared=any(_shares_with_a_job(state, member) for member in state.gang(allocation)),
    )


def _shares_with_a_job(state: ClusterState, member: Allocation) -> bool:
    return any(
        other.workload not in state.services and not set(other.devices).isdisjoint(member.devices)
        for other in state.node_infos[member.node].allocations.values()
        if other.stage is not Stage.OFFLOADED
    )


def _pass_of(token: Token) -> Pass:
    """A viewer's names no user, so that it opens no job's port: that is as good as a shell."""
    holder = token.identity
    return Pass("" if holder.role is Role.VIEWER else holder.user, holder.admin, token.expires_ns)


class Gateways:
    def __init__(self, cluster: Cluster, tokens: Tokens, usage: CallerUsage) -> None:
        self._usage = usage
        self._cluster, self._tokens = cluster, tokens
        self._urls: dict[Peer, str] = {}
        self._numbers = count()
        self._active_until_s: dict[Peer, dict[str, float]] = {}
        """For each gateway, by service."""
        workloads = cluster.state.workloads.values()
        self._jobs_with_ports = {w.id for w in workloads if not w.is_service and is_routed(w)}
        self.url: str | None = None
        """That of the gateway which has been linked longest, or else of the last one seen."""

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
            await race(
                peer.keep_told(self._routes),
                self._usage.keep_told(peer),
                self._listen(peer, source),
            )
        finally:
            del self._urls[peer]
            if self._active_until_s.pop(peer, None):
                self.refresh()
            self.url = next(iter(self._urls.values()), self.url)
            self._cluster.post(DemandSeen(source, ()))

    async def _listen(self, peer: Peer, source: str) -> None:
        while True:
            if isinstance(message := await peer.receive(), Traffic):
                self._cluster.post(DemandSeen(source, message.demands))
                self._note_activity(peer, message)
            else:
                await self._usage.heard(peer, message)

    def _note_activity(self, peer: Peer, traffic: Traffic) -> None:
        now_s, before = time.monotonic(), self._active_until_s.get(peer, {})
        active = {service: until_s for service, until_s in before.items() if until_s > now_s}
        active |= {demand.service: now_s + ACTIVE_S for demand in traffic.demands}
        self._active_until_s[peer] = active
        if active.keys() != before.keys() and len(self._urls) > 1:
            self.refresh()

    def _gateways_serving(self, service: str) -> int:
        now_s = time.monotonic()
        return sum(active.get(service, 0) > now_s for active in self._active_until_s.values())

    def _routes(self) -> Routes:
        state = self._cluster.state
        passes = {
            key: _pass_of(token)
            for key, token in (self._tokens.by_digest | self._tokens.vouched).items()
            if token.identity.role in PEOPLE
        }
        services = map(self._route, filter(is_routed, (state.workloads[i] for i in state.services)))
        ports = (self._port(state.workloads[id_]) for id_ in self._jobs_with_ports)
        return Routes((*services, *ports), passes, keys=self._usage.keys.by_digest)

    def _port(self, job: Workload) -> Route:
        state = self._cluster.state
        first = [m for m in state.members(job.id)[:1] if STAGE_RESOURCES[m.stage].goal]
        endpoints = tuple(endpoint_of(state, member) for member in first)
        return Route(job.id, prefix_of(job), endpoints, 1, 0, only_for=(job.owner,))

    def _route(self, workload: Workload) -> Route:
        state, spec = self._cluster.state, workload.service
        replicas = ready_replicas(state, workload.id)
        replicas.sort(key=lambda r: (r.version != workload.version, -r.version, r.rank))
        endpoints = tuple(endpoint_of(state, replica) for replica in replicas)
        prefix = prefix_of(workload)
        members = state.members(workload.id)
        return Route(
            workload.id,
            prefix,
            endpoints,
            spec.concurrency,
            spec.queue_timeout,
            spec.auth,
            request_timeout_ns=spec.request_timeout,
            weights=traffic_weights(workload),
            ttft_ns=spec.ttft or 0,
            gateways=self._gateways_serving(workload.id) or 1,
            unreachable=tuple(m.id for m in members if state.nodes[m.node].silent),
            models=spec.served_models(),
            health=spec.health,
        )

    def committed(self, _: list[Event], decision: Decision) -> None:
        services, jobs, stale = self._cluster.state.services, self._jobs_with_ports, False
        for change in decision.changes:
            match change.record:
                case Node() | Workload(is_service=True):
                    stale = True
                case Workload() as job if job.job.port:
                    (jobs.add if is_routed(job) else jobs.discard)(job.id)
                    stale = True
                case Allocation(workload=id_) if id_ in services or id_ in jobs:
                    stale = True
                case Allocation(node=node) if not stale:
                    stale = self._has_replicas(node)
        if stale:
            self.refresh()

    def _has_replicas(self, node: str) -> bool:
        state = self._cluster.state
        allocations = state.node_infos[node].allocations if node in state.node_infos else {}
        return any(each.workload in state.services for each in allocations.values())
