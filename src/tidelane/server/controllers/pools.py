"""Keeping a driver at work for each pool that has, or may get, machines."""

import asyncio
from functools import partial

from tidelane.core.queries import declared_pool
from tidelane.host.daemon import woken
from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.model.fleet import Machine, MachineStage
from tidelane.model.records import Declaration, Node
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.units import MINUTE
from tidelane.pools.driver import PoolDriver
from tidelane.pools.provider import ProviderContext
from tidelane.server.auth.tickets import issue_ticket
from tidelane.server.context import Context
from tidelane.server.controllers import Controller
from tidelane.server.hosting import Hosting
from tidelane.store.cluster_id import cluster_id

_CALL_FOR_ACTION = (MachineStage.REQUESTED, MachineStage.RETURNING)


def begin(context: Context) -> Controller:
    return context.part(Drivers).run()


class Drivers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._running: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._changed = asyncio.Event()
        self._inherited = {machine.request for machine in context.state.table(Machine).values()}
        context.cluster.listeners.append(self._committed)
        context.agents.lease_of = self._lease_of

    async def run(self) -> None:
        try:
            while True:
                state = self._context.state
                self._running = {k: v for k, v in self._running.items() if not v[0].done()}
                names = {spec.name for spec in state.declared(PoolSpec) if spec.elastic}
                names |= set(state.pools.by_pool.groups)
                for name in names - self._running.keys():
                    self._start(name)
                await woken(self._changed, 5)
        finally:
            for task, _ in self._running.values():
                task.cancel()
            await asyncio.gather(*(t for t, _ in self._running.values()), return_exceptions=True)

    def _start(self, name: str) -> None:
        context, wake = self._context, asyncio.Event()
        folder = context.home / "pools" / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        ticket = partial(self._ticket, name)
        cluster = cluster_id(context.database)
        site = ProviderContext(
            cluster, context.url, folder, ticket, wake.set, context.part(Hosting)
        )
        records = partial(self._records, name)
        driver = PoolDriver(site, wake, records, context.cluster.ask, self._inherited)
        self._running[name] = asyncio.create_task(driver.run()), wake

    def _records(self, name: str) -> tuple[PoolSpec | None, list[Machine]]:
        state = self._context.state
        machines, spec = state.pools.machines_of(name), declared_pool(state, name)
        if not (spec and spec.elastic):
            spec = next((m.last_spec for m in machines if m.last_spec), None)
        return spec, machines

    def _ticket(self, pool: str, node: str) -> str:
        spec = self._records(pool)[0]
        return issue_ticket(self._context, node, pool, (spec.start_timeout if spec else 0) + MINUTE)

    def _lease_of(self, node: Node) -> int:
        spec = declared_pool(self._context.state, node.pool)
        return spec.lease or 0 if spec else 0

    def _committed(self, _: list[Event], decision: Decision) -> None:
        for change in decision.changes:
            record, before, after = change.record, change.before, change.after
            if isinstance(after, Machine) and after.stage in _CALL_FOR_ACTION:
                if not (isinstance(before, Machine) and before.stage is after.stage):
                    self._wake(after.pool)
            elif isinstance(before, Machine) and after is None and not before.standing:
                self._context.tokens.revoke_node(before.id)
            elif isinstance(after, Node) and after.pool and (after.silent or before is None):
                self._wake(after.pool)
            elif isinstance(record, Declaration) and isinstance(record.spec, PoolSpec):
                self._changed.set()
                self._wake(record.spec.name)
                for node, peer in self._context.agents.peers.items():
                    if (known := self._context.state.nodes.get(node)) and known.pool:
                        peer.stale.set()  # Its orders carry the lease.

    def _wake(self, pool: str) -> None:
        if running := self._running.get(pool):
            running[1].set()
