"""Holding the next run of each schedule against the grants and policies of the day."""

import asyncio
import logging
import time

from tidelane.core.queries import is_active
from tidelane.host.daemon import woken
from tidelane.model.changes import Decision
from tidelane.model.errors import Forbidden, Refused, TidelaneError, Unauthenticated
from tidelane.model.events import Edit, Event, RunReviewed
from tidelane.model.identity import SERVER, Role
from tidelane.model.records import Declaration, JobArray, Record, Workload, template_of
from tidelane.server.admission import SpecAdmission
from tidelane.server.auth.audit import AuditItem, AuditLog
from tidelane.server.auth.owners import Owners
from tidelane.server.cluster import Cluster

log = logging.getLogger(__name__)

REVIEW_ALL_EVERY_S = 60.0
"""Tokens come and go without a commit, and so do their groups."""


class ScheduleReviews:
    def __init__(
        self, cluster: Cluster, admission: SpecAdmission, owners: Owners, audit: AuditLog
    ) -> None:
        self._cluster, self._admission = cluster, admission
        self._owners, self._audit = owners, audit
        self._runs = {record.id for record in cluster.state.records() if _is_waiting_run(record)}
        self._due: set[str] = set()
        self._wake = asyncio.Event()

    def committed(self, _: list[Event], decision: Decision) -> None:
        for change in decision.changes:
            if isinstance(change.record, Declaration):
                self._due |= self._runs
            elif _is_waiting_run(change.record):
                self._runs.add(change.record.id)
                self._due.add(change.record.id)
        if self._due:
            self._wake.set()

    async def run(self) -> None:
        all_at_s = 0.0
        while True:
            if time.monotonic() >= all_at_s:
                all_at_s = time.monotonic() + REVIEW_ALL_EVERY_S
                self._due |= self._runs
            while self._due:
                try:
                    await self._review(id_ := self._due.pop())
                except TidelaneError as error:
                    log.warning("cannot review the scheduled job %s just now: %s", id_, error)
                await asyncio.sleep(0)
            await woken(self._wake, all_at_s - time.monotonic())

    async def _review(self, id_: str) -> None:
        found = self._cluster.state.submitted(id_)
        if not (found and _is_waiting_run(found)):
            self._runs.discard(id_)
            return
        job = template_of(found)
        refusal = await self._refusal(job)
        if refusal != job.refusal:
            items = [AuditItem(f"job/{job.name}", "refused", f"id {id_}: {refusal}")]
            event = RunReviewed(id_, refusal)
            await self._audit.ask(SERVER, "review", event, lambda _: items if refusal else [])

    async def _refusal(self, job: Workload) -> str:
        """A run that passes also gets the defaults that policies have come to give."""
        try:
            owner = self._owners.of(job)
            if owner.role is Role.VIEWER:
                raise Forbidden(f"{job.owner} is now a viewer. Ask an admin for a member's token.")
            admitted = await self._admission.vet_run(owner, job)
            if admitted.spec != job.spec:
                edit = Edit(job.id, job.spec, admitted.spec, owner.admin, waived=admitted.waived)
                await self._cluster.ask(edit)
        except (Refused, Forbidden, Unauthenticated) as error:
            return f"this run is refused: {error}"
        return ""


def _is_waiting_run(record: Record) -> bool:
    """Once its time has come and it was let through, it is a job like any other."""
    if not isinstance(record, Workload | JobArray):
        return False
    job = template_of(record)
    if job.is_service or not job.job.cron or job.array or not is_active(record):
        return False
    return bool(job.refusal) or job.begin_ns > time.time_ns()
