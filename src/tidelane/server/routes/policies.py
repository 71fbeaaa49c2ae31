"""Trying rules without applying them, and the presets on offer."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from tidelane.model.identity import Identity, Role
from tidelane.model.specs.governance import PolicySpec
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.model.team_views import PolicyCheck
from tidelane.policy.admission import Case
from tidelane.server.auth.roles import Member, Viewer, owns
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1", tags=["policy"])


class CheckRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    specs: list[dict[str, Any]] = []
    running: bool = False


@router.post("/policy/check")
async def check_policy(server: Server, caller: Member, body: CheckRequest) -> PolicyCheck:
    """What the applied policies, and those in `specs`, say of the workloads in `specs`.

    With `running`, also of those that have not ended: the caller's or, for an admin, everyone's.
    """
    server.audit.note(caller, "check policy")
    specs = [parse_spec(data, document) for document, data in enumerate(body.specs)]
    cases = [
        Case(caller, spec, document=document)
        for document, spec in enumerate(specs)
        if isinstance(spec, WorkloadSpec)
    ]
    if body.running:
        known = server.tokens.by_digest | server.tokens.vouched
        owners = {token.identity.user: token.identity for token in known.values()}
        active = {w.array or w.id: w for w in server.state.workloads.values() if not w.outcome}
        cases += (
            Case(owners.get(w.owner) or Identity(w.owner, Role.MEMBER), w.spec)
            for w in active.values()
            if owns(caller, w)
        )
    applied, presets = server.state.declared(PolicySpec), server.admission.presets(specs)
    return await server.policy_dry_runs.check(specs, applied, cases, presets)


@router.get("/presets")
async def presets(server: Server, _: Viewer) -> list[dict[str, Any]]:
    """The built-in sizes as they are on this fleet, and the applied ones."""
    return [preset.written() for preset in server.admission.presets().values()]
