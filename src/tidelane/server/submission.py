"""Specs from a request, checked and handed to the core."""

import hashlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tidelane.core.queries import ClusterState
from tidelane.model.errors import Forbidden, Problem, Refused
from tidelane.model.events import Apply, Submission
from tidelane.model.identity import Identity
from tidelane.model.records import ID_LENGTH, id_for
from tidelane.model.specs.base import Spec
from tidelane.model.specs.parsing import parse_spec, revised
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.workloads import JobSpec, WorkloadSpec
from tidelane.model.views import Applied
from tidelane.policy.slurm_names import QueueMap, request_of
from tidelane.server.admission import Admitted, SpecAdmission
from tidelane.server.auth.audit import AuditItem, AuditLog
from tidelane.server.cluster import Cluster
from tidelane.store.archive import Archive


class Submitter:
    def __init__(
        self, cluster: Cluster, archive: Archive, admission: SpecAdmission, audit: AuditLog
    ) -> None:
        self._cluster, self._archive = cluster, archive
        self._admission, self._audit = admission, audit

    async def submit(
        self,
        caller: Identity,
        written: Sequence[Any],
        *,
        key: str | None = None,
        always_new: bool = False,
        rerun: bool = False,
        replace_running: bool = False,
        dry_run: bool = False,
        prune: bool = False,
        pods: Sequence[Mapping[str, Any]] = (),
        edited_from: Spec | None = None,
        number: int = 0,
    ) -> list[Applied]:
        """`pods` has, for work that came from Kubernetes, the real pod behind each spec.

        `edited_from` is the spec, as it was first submitted, of a job that runs again.
        """
        queued = [_with_slurm_queue(self._cluster.state, s) for s in _parsed(caller, written)]
        vetted = await self._admission.vet(caller, [each.spec for each in queued], pods)
        for before, after in zip(queued, vetted, strict=True):
            after.warnings += before.warnings
        submissions = [
            Submission(
                each.spec,
                id_for(each.spec, _id(caller, key, document)),
                number=number,
                waived=each.waived,
            )
            for document, each in enumerate(vetted)
        ]
        ids = (i for s in submissions for i in self._referred_to(caller, s, key, always_new))
        forgotten = (i for i in dict.fromkeys(ids) if i and not self._cluster.state.submitted(i))
        history = filter(None, map(self._archive.by_id, forgotten))
        event = Apply(
            owner=caller.user,
            submissions=tuple(submissions),
            admin=caller.admin,
            always_new=always_new,
            rerun=rerun,
            replace=replace_running,
            dry_run=dry_run,
            prune=prune,
            history=tuple(history),
            edited_from=edited_from,
            groups=caller.groups,
        )
        changes = [_changes(self._cluster.state, each.spec) for each in vetted]

        def items(answers: list[Applied]) -> list[AuditItem]:
            applied = [
                item
                for result, each, changed in zip(
                    answers[: len(vetted)], vetted, changes, strict=True
                )
                if result.action != "unchanged"
                for item in _audit_items(result, each, changed)
            ]
            pruned = [
                AuditItem(f"{r.type}/{r.name}", r.action, "pruned") for r in answers[len(vetted) :]
            ]
            return [] if dry_run else applied + pruned

        answers = await self._audit.ask(caller, "submit" if always_new else "apply", event, items)
        results, pruned = answers[: len(vetted)], answers[len(vetted) :]
        return [
            replace(result, warnings=result.warnings + each.warnings)
            for result, each in zip(results, vetted, strict=True)
        ] + pruned

    def _referred_to(
        self, caller: Identity, submission: Submission, key: str | None, always_new: bool
    ) -> Iterator[str | None]:
        """The ids of the finished work that the core may need to know of."""
        spec = submission.spec
        if key is not None:
            yield submission.id
        if isinstance(spec, JobSpec):
            if not always_new:
                yield self._archive.latest_id(caller.user, spec.name)
            for name in (*spec.after, *spec.after_any, *spec.after_failure):
                yield name
                yield self._archive.latest_id(caller.user, name)


def _parsed(caller: Identity, written: Sequence[Any]) -> list[Spec]:
    specs, problems = [], list[Problem]()
    for document, data in enumerate(written):
        try:
            specs.append(spec := parse_spec(data))
            spec.check_runnable()
        except Refused as refusal:
            problems += (replace(problem, document=document) for problem in refusal.problems)
        else:
            if not isinstance(spec, WorkloadSpec) and not caller.admin:
                raise Forbidden(f"only an admin may apply a {spec.type}.")
    if problems:
        raise Refused(*problems)
    return specs


def _with_slurm_queue(state: ClusterState, spec: Spec) -> Admitted:
    """A script's job that names no queue gets that of its partition, account and QOS."""
    admitted = Admitted(spec)
    if isinstance(spec, JobSpec) and "queue" not in spec.model_fields_set:
        asked = request_of(spec)
        queues = QueueMap(state.declared(QueueSpec)) if any(asked) else None
        queue = queues and queues.checked_queue_for(asked, admitted.warnings)
        if queue and queue != spec.queue:
            admitted.spec = revised(spec, queue=queue)
    return admitted


def _changes(state: ClusterState, spec: Spec) -> str:
    """For the audit log. A workload's command and variables are its owner's business."""
    if isinstance(spec, WorkloadSpec):
        return f"queue {spec.queue}"
    declared = state.declarations.get(f"{spec.type}/{spec.name}")
    before = declared.spec.written() if declared else {"type": spec.type, "name": spec.name}
    after = spec.written()
    return "; ".join(
        f"{field}: {_shown(before.get(field))} -> {_shown(after.get(field))}"
        for field in before | after
        if before.get(field) != after.get(field)
    )


def _shown(value: object) -> str:
    """As one would write it in a spec."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_shown(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_shown, value)) + "]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _audit_items(result: Applied, vetted: Admitted, changes: str) -> Iterator[AuditItem]:
    target = f"{result.type}/{result.name}"
    yield AuditItem(target, result.action, f"id {result.id}, {changes}" if result.id else changes)
    for finding in vetted.findings:
        yield AuditItem(target, "violation", f"policy {finding.policy}: {finding.message}")


def _id(caller: Identity, key: str | None, document: int) -> str:
    """An idempotency key fixes the id, so a repeat finds its result with no table to keep."""
    if key is None:
        return secrets.token_hex(ID_LENGTH // 2)
    return hashlib.sha256(repr((caller.user, key, document)).encode()).hexdigest()
