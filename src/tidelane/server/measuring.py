"""Agents' measurements, gathered by workload for right-sizing."""

import asyncio
import logging
import time

from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from tidelane.accounting.use import Use
from tidelane.model.changes import Decision
from tidelane.model.events import Event, Measured
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import Stage, WorkloadState
from tidelane.model.units import SECOND
from tidelane.server.billing import Billing
from tidelane.server.cluster import Cluster
from tidelane.store.archive import Archive
from tidelane.store.database import cause_of
from tidelane.store.uses import read_uses, save_uses

log = logging.getLogger(__name__)

MAX_GAP_NS = 10 * SECOND
SAVE_EVERY_S = 5.0
SAVED_AT_A_TIME = 200
"""Running work takes turns to be saved, so that a large fleet never stalls the server."""


class UsageRecorder:
    def __init__(
        self, cluster: Cluster, database: Engine, archive: Archive, billing: Billing
    ) -> None:
        self._cluster, self._database, self._billing = cluster, database, billing
        self.unsaved_endings: list[Use] = []
        self.running = {use.id: use for use in read_uses(database, ended=False)}
        self._changed: dict[str, None] = {}
        self._paused_ns: dict[str, int] = {}
        for id_ in list(self.running):
            known = cluster.state.workloads.get(id_) or archive.by_id(id_)
            if isinstance(known, Workload) and known.finished_ns:
                self._end(known)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SAVE_EVERY_S)
            turn = list(self._changed)[:SAVED_AT_A_TIME]
            try:
                if saved := self.unsaved_endings + [self.running[id_] for id_ in turn]:
                    save_uses(self._database, saved, time.time_ns())
            except SQLAlchemyError as error:
                log.warning("cannot save measured use: %s", cause_of(error))
                continue
            self.unsaved_endings = []
            for id_ in turn:
                del self._changed[id_]

    def committed(self, events: list[Event], decision: Decision) -> None:
        for event in events:
            if isinstance(event, Measured):
                self._take(event)
        for change in decision.changes if self.running else ():
            record = change.record
            if isinstance(record, Workload) and record.finished_ns and record.id in self.running:
                self._end(record)
            elif change.after is None:
                self._paused_ns.pop(record.id, None)

    def _take(self, measured: Measured) -> None:
        state = self._cluster.state
        for load in measured.loads:
            member = state.allocations.get(load.allocation)
            if not (member and member.stage is Stage.RUNNING and member.node == measured.node):
                continue
            # A second in which requests paused it says little of what it would use.
            if load.paused_ns != self._paused_ns.get(member.id, 0):
                self._paused_ns[member.id] = load.paused_ns
            elif load.memory_mib:
                use = self.running.get(member.workload)
                if use is None or use.shape != member.shape:
                    use = self.running[member.workload] = self._new(member)
                use.members = member.size
                use.add(load, state.now, MAX_GAP_NS)
                self._changed[use.id] = None

    def _new(self, member: Allocation) -> Use:
        state = self._cluster.state
        workload, devices = (
            state.workloads[member.workload],
            state.nodes[member.node].hardware.devices,
        )
        return Use(
            workload.id,
            workload.name,
            workload.owner,
            workload.spec.queue,
            member.shape,
            workload.is_service,
            card_mib=min((devices[index].memory_mib for index in member.devices), default=0),
            price=self._billing.price_of(member.node, workload.spec.tier),
            cpu_price=self._billing.price_of(member.node, workload.spec.tier, "cpu"),
            memory_price=self._billing.price_of(member.node, workload.spec.tier, "memory"),
        )

    def _end(self, workload: Workload) -> None:
        use = self.running.pop(workload.id)
        use.ended, use.succeeded = True, workload.outcome is WorkloadState.SUCCEEDED
        self._changed.pop(use.id, None)
        self.unsaved_endings.append(use)
