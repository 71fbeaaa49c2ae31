"""Keeping a driver at work for each pool that has, or may get, machines."""

import asyncio
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Engine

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
from tidelane.server.cluster import Cluster
from tidelane.server.hosting import Hosting
from tidelane.store.cluster_id import cluster_id
from tidelane.store.tokens import Tokens

_CALL_FOR_ACTION = (MachineStage.REQUESTED, MachineStage.RETURNING)


class _Running(NamedTuple):
    task: asyncio.Task[None]
    wake: asyncio.Event


class PoolDrivers:
    def __init__(
        self,
        cluster: Cluster,
        database: Engine,
        tokens: Tokens,
        hosting: Hosting,
        folder: Path,
        url: str,
    ) -> None:
        self._cluster, self._database, self._tokens = cluster, database, tokens
        self._hosting, self._folder, self._url = hosting, folder, url
        self._running: dict[str, _Running] = {}
        self._changed = asyncio.Event()
        self._inherited = {machine.request for machine in cluster.state.table(Machine).values()}

    async def run(self) -> None:
        try:
            while True:
                state = self._cluster.state
                self._running = {k: v for k, v in self._running.items() if not v.task.done()}
                names = {spec.name for spec in state.declared(PoolSpec) if spec.elastic}
                names |= set(state.pools.by_pool.groups)
                for name in names - self._running.keys():
                    self._start(name)
                await woken(self._changed, 5)
        finally:
            tasks = [running.task for running in self._running.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, name: str) -> None:
        folder, wake = self._folder / name, asyncio.Event()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        ticket = partial(self._ticket, name)
        context = ProviderContext(
            cluster_id(self._database), self._url, folder, ticket, wake.set, self._hosting
        )
        records = partial(self._records, name)
        driver = PoolDriver(context, wake, records, self._cluster.ask, self._inherited)
        self._running[name] = _Running(asyncio.create_task(driver.run()), wake)

    def _records(self, name: str) -> tuple[PoolSpec | None, list[Machine]]:
        state = self._cluster.state
        machines, spec = state.pools.machines_of(name), declared_pool(state, name)
        if not (spec and spec.elastic):
            spec = next((m.last_spec for m in machines if m.last_spec), None)
        return spec, machines

    def _ticket(self, pool: str, node: str) -> str:
        spec, _ = self._records(pool)
        lifetime_ns = (spec.start_timeout if spec else 0) + MINUTE
        return issue_ticket(self._tokens, self._url, node, pool, lifetime_ns)

    def committed(self, _: list[Event], decision: Decision) -> None:
        for change in decision.changes:
            record, before, after = change.record, change.before, change.after
            if isinstance(after, Machine) and after.stage in _CALL_FOR_ACTION:
                if not (isinstance(before, Machine) and before.stage is after.stage):
                    self._wake(after.pool)
            elif isinstance(before, Machine) and after is None and not before.standing:
                self._tokens.revoke_node(before.id)
            elif isinstance(after, Node) and after.pool and (after.silent or before is None):
                self._wake(after.pool)
            elif isinstance(record, Declaration) and isinstance(record.spec, PoolSpec):
                self._changed.set()
                self._wake(record.spec.name)

    def _wake(self, pool: str) -> None:
        if running := self._running.get(pool):
            running.wake.set()
