"""Specs from a request, checked and handed to the core."""

import hashlib
import secrets
from collections.abc import Sequence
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
) -> list[Applied]:
    submissions, problems = [], list[Problem]()
    for document, data in enumerate(written):
        try:
            spec = _accepted(caller, data)
        except Refused as refusal:
            problems += (replace(problem, document=document) for problem in refusal.problems)
        else:
            submissions.append(Submission(spec, _id(caller, key, document)))
    if problems:
        raise Refused(*problems)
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
        history=tuple(history),
    )
    return await server.cluster.ask(event)


def _accepted(caller: Identity, data: Any) -> Spec:
    spec = parse_spec(data)
    spec.check_runnable()
    if not isinstance(spec, WorkloadSpec) and not caller.admin:
        raise Forbidden(f"only an admin may apply a {spec.type}.")
    return spec


def _id(caller: Identity, key: str | None, document: int) -> str:
    """An idempotency key fixes the id, so a repeat finds its result with no table to keep."""
    if key is None:
        return secrets.token_hex(ID_LENGTH // 2)
    return hashlib.sha256(repr((caller.user, key, document)).encode()).hexdigest()[:ID_LENGTH]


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
