"""Specs from a request, checked and handed to the core."""

import hashlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tidelane.model.errors import Forbidden, Problem, Refused
from tidelane.model.events import Apply, Submission
from tidelane.model.identity import Identity
from tidelane.model.records import Workload
from tidelane.model.specs.base import Spec
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.specs.workloads import JobSpec, WorkloadSpec
from tidelane.model.views import Applied
from tidelane.server.admission import Admitted, SpecAdmission
from tidelane.server.auth.audit import Deed, carry_out
from tidelane.server.context import Context

ID_LENGTH = 12


async def take_in(
    server: Context,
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
) -> list[Applied]:
    """`pods` has, for work that came from Kubernetes, the real pod behind each spec."""
    vetted = await server.part(SpecAdmission).vet(caller, _parsed(caller, written), pods)
    submissions = [
        Submission(each.spec, _spelled(_id(caller, key, document), each.spec))
        for document, each in enumerate(vetted)
    ]
    history = [
        workload
        for submission in submissions
        for workload in _history(server, caller, submission, key is not None, always_new)
    ]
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
    )
    changes = [_changes(server, each.spec) for each in vetted]

    def deeds(answers: list[Applied]) -> list[Deed]:
        applied = [
            deed
            for result, each, changed in zip(answers[: len(vetted)], vetted, changes, strict=True)
            if result.action != "unchanged"
            for deed in _deeds(result, each, changed)
        ]
        pruned = [(f"{r.type}/{r.name}", r.action, "pruned") for r in answers[len(vetted) :]]
        return [] if dry_run else applied + pruned

    answers = await carry_out(server, caller, "submit" if always_new else "apply", event, deeds)
    results, pruned = answers[: len(vetted)], answers[len(vetted) :]
    return [
        replace(result, warnings=result.warnings + each.warnings)
        for result, each in zip(results, vetted, strict=True)
    ] + pruned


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


def _changes(server: Context, spec: Spec) -> str:
    """For the audit log. A workload's command and variables are its owner's business."""
    if isinstance(spec, WorkloadSpec):
        return f"queue {spec.queue}"
    declared = server.state.declarations.get(f"{spec.type}/{spec.name}")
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


def _deeds(result: Applied, vetted: Admitted, changes: str) -> Iterator[Deed]:
    target = f"{result.type}/{result.name}"
    yield target, result.action, f"id {result.id}, {changes}" if result.id else changes
    for finding in vetted.findings:
        yield target, "violation", f"policy {finding.policy}: {finding.message}"


def _id(caller: Identity, key: str | None, document: int) -> str:
    """An idempotency key fixes the id, so a repeat finds its result with no table to keep."""
    if key is None:
        return secrets.token_hex(ID_LENGTH // 2)
    return hashlib.sha256(repr((caller.user, key, document)).encode()).hexdigest()[:ID_LENGTH]


def _spelled(id_: str, spec: Spec) -> str:
    """Slurm scripts do arithmetic on their job's id, so theirs is decimal."""
    return str(10**14 + int(id_, 16)) if isinstance(spec, JobSpec) and spec.slurm else id_


def _history(
    server: Context, caller: Identity, submission: Submission, keyed: bool, always_new: bool
) -> list[Workload]:
    spec, archive = submission.spec, server.archive
    found = archive.by_id(submission.id) if keyed else []
    if isinstance(spec, JobSpec):
        if not always_new:
            found += archive.latest(caller.user, spec.name)
        for name in (*spec.after, *spec.after_any, *spec.after_failure):
            found += archive.by_id(name) or archive.latest(caller.user, name)
    return found
