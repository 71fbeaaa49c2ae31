"""Keeping queues, grants, policies and budgets equal to their custom resources in Kubernetes.

A declaration that came from one is owned by `KUBERNETES`. That is how a resource which was deleted
while no server ran is still noticed, with no finalizer to hold up an uninstall.
"""

import asyncio
import logging
from dataclasses import asdict
from datetime import UTC, datetime
from typing import NamedTuple

from tidelane.core.queries import queue_views
from tidelane.host.daemon import race, woken
from tidelane.model.errors import NotFound, Refused
from tidelane.model.events import Undeclare
from tidelane.model.identity import KUBERNETES
from tidelane.model.records import Declaration
from tidelane.pools.kubernetes.client.api import Api, ApiError
from tidelane.pools.kubernetes.client.informer import Informer
from tidelane.pools.kubernetes.client.objects import Json, Metadata, Object
from tidelane.server.auth.audit import AuditItem
from tidelane.server.context import Context

log = logging.getLogger(__name__)

GROUP = "/apis/tidelane.dev/v1alpha1"
PLURALS = {"queue": "queues", "grant": "grants", "policy": "policies", "budget": "budgets"}
"""In the order of applying, since the others may name a queue."""
RESYNC_S = 5.0
MAX_MESSAGE = 4000
_FIGURES = {
    "queue": ("used", "guarantee", "limit", "waiting"),
    "budget": ("spent", "limit", "unit", "state"),
}


class _Metadata(Metadata, frozen=True):
    generation: int = 0


class Resource(Object, frozen=True):
    metadata: _Metadata = _Metadata()
    spec: Json = {}
    status: Json = {}


class _Verdict(NamedTuple):
    generation: int
    declaration: Declaration | None
    """What it became, or None if it was refused."""
    message: str


class CustomResources:
    def __init__(self, api: Api, context: Context) -> None:
        self._api, self._cluster, self._submitter = api, context.cluster, context.submitter
        self._budgets, self._audit = context.budgets, context.audit
        self._informers = {
            kind: Informer(api, Resource, f"{GROUP}/{plural}", self._changed)
            for kind, plural in PLURALS.items()
        }
        self._verdicts: dict[str, _Verdict] = {}
        """By uid."""
        self._troubles: set[str] = set()
        self._wake = asyncio.Event()

    async def run(self) -> None:
        await race(self._repeat(), *(informer.follow() for informer in self._informers.values()))

    def _changed(self, before: Resource | None, after: Resource | None) -> None:
        if not (before and after and before.metadata.generation == after.metadata.generation):
            self._wake.set()

    async def _repeat(self) -> None:
        for informer in self._informers.values():
            await informer.listed.wait()
        while True:
            try:
                troubles = await self._reconcile()
            except Exception as error:  # No object in Kubernetes may stop the server.
                troubles = {f"cannot keep up with custom resources: {error!r}"}
            for trouble in troubles - self._troubles:
                log.warning("%s", trouble)
            self._troubles = troubles
            await woken(self._wake, RESYNC_S)

    async def _reconcile(self) -> set[str]:
        """Returns what went wrong and has no status to show in."""
        found = [
            (k, r) for k, informer in self._informers.items() for r in informer.by_uid.values()
        ]
        self._verdicts = {each.uid: await self._apply(kind, each) for kind, each in found}
        troubles = await self._delete_all_but({f"{kind}/{each.name}" for kind, each in found})
        figures = {("queue", view.name): asdict(view) for view in queue_views(self._cluster.state)}
        figures |= {("budget", view.name): asdict(view) for view in self._budgets.views}
        for kind, each in found:
            own = figures.get((kind, each.name), {})
            status = {name: own.get(name) for name in _FIGURES.get(kind, ())}
            try:
                await self._report(kind, each, status)
            except ApiError as error:
                if error.status not in (404, 409):
                    troubles.add(f"cannot write the status of a {kind}: {error}")
        return troubles

    async def _apply(self, kind: str, resource: Resource) -> _Verdict:
        """A refusal or a warning is tried again, since what it lacked may have come."""
        id_, generation = f"{kind}/{resource.name}", resource.metadata.generation
        before, declared = self._verdicts.get(resource.uid), self._declared(id_)
        if before and declared and before == _Verdict(generation, declared, ""):
            return before
        try:
            spec = {**resource.spec, "type": kind, "name": resource.name}
            (applied,) = await self._submitter.submit(KUBERNETES, [spec])
        except Refused as refusal:
            return _Verdict(generation, None, str(refusal))
        if applied.action == "created":
            self._wake.set()  # Another may have waited for it.
        return _Verdict(generation, self._declared(id_), " ".join(applied.warnings))

    def _declared(self, id_: str) -> Declaration | None:
        return self._cluster.state.declarations.get(id_)

    async def _delete_all_but(self, wanted: set[str]) -> set[str]:
        troubles = set()
        for each in list(self._cluster.state.declarations.values()):
            if (
                each.owner == KUBERNETES.user
                and each.spec.type in PLURALS
                and each.id not in wanted
            ):
                try:
                    await self._delete(each)
                except (Refused, NotFound) as error:
                    troubles.add(f"{each.id} outlasts its custom resource: {error}")
        return troubles

    async def _delete(self, declaration: Declaration) -> None:
        event = Undeclare(declaration.spec.type, declaration.spec.name)
        item = AuditItem(declaration.id, "deleted")
        await self._audit.ask(KUBERNETES, "delete", event, lambda _: [item])

    async def _report(self, kind: str, resource: Resource, figures: Json) -> None:
        verdict = self._verdicts[resource.uid]
        ready = {
            "type": "Ready",
            "status": "True" if verdict.declaration else "False",
            "reason": "Applied" if verdict.declaration else "Refused",
            "message": verdict.message[:MAX_MESSAGE],
            "observedGeneration": verdict.generation,
            "lastTransitionTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        }
        for earlier in resource.status.get("conditions", ()):
            if earlier["status"] == ready["status"]:
                ready["lastTransitionTime"] = earlier["lastTransitionTime"]
        status = {"observedGeneration": verdict.generation, "conditions": [ready], **figures}
        if any(resource.status.get(name) != value for name, value in status.items()):
            path = f"{GROUP}/{PLURALS[kind]}/{resource.name}/status"
            patch = {"metadata": {"uid": resource.uid}, "status": status}
            self._informers[kind].note(await self._api.call("PATCH", path, patch))
