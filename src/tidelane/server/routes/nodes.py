"""The fleet's nodes."""

import time
from datetime import UTC
from typing import Annotated

from fastapi import APIRouter, Query

from tidelane.core.queries import drain_plan
from tidelane.model.calendar import parse_begin
from tidelane.model.drains import DrainPlan
from tidelane.model.errors import NotFound, Problem, Refused, suggestion
from tidelane.model.events import Drain, Undrain
from tidelane.model.specs.reservation import MAX_REASON
from tidelane.model.views import NodeView
from tidelane.server.auth.audit import AuditItem
from tidelane.server.auth.roles import Admin, Viewer
from tidelane.server.context import Server
from tidelane.server.views import node_view

router = APIRouter(prefix="/api/v1/nodes", tags=["nodes"])

Deadline = Annotated[str, Query(description="A delay such as 2h, or a time, which is read as UTC.")]


@router.get("")
async def nodes(server: Server, _: Viewer) -> list[NodeView]:
    return [node_view(server.state, name) for name in sorted(server.state.nodes)]


@router.get("/{node}/drain")
async def plan_drain(server: Server, _: Viewer, node: str, deadline: Deadline = "") -> DrainPlan:
    """What draining it would do and lose. It changes nothing."""
    state, now_ns = server.state, time.time_ns()
    if node not in state.nodes:
        raise NotFound(f'there is no node "{node}". {suggestion(node, list(state.nodes)[:50])}')
    return drain_plan(state, node, now_ns, now_ns + _within_ns(deadline))


@router.post("/{node}/drain", status_code=204)
async def drain(
    server: Server,
    caller: Admin,
    node: str,
    force: bool = False,
    reason: Annotated[str, Query(max_length=MAX_REASON)] = "",
    deadline: Deadline = "",
) -> None:
    """Move its work elsewhere. With `force`, a node that is not responding is forgotten."""
    details = ("by force" if force else "", deadline and f"deadline {deadline}", reason)
    item = AuditItem(f"node/{node}", "done", "; ".join(filter(None, details)))
    event = Drain(node, " ".join(reason.replace("\0", " ").split()), force, _within_ns(deadline))
    await server.audit.ask(caller, "drain", event, lambda _: [item])


@router.post("/{node}/undrain", status_code=204)
async def undrain(server: Server, caller: Admin, node: str) -> None:
    item = AuditItem(f"node/{node}", "done")
    await server.audit.ask(caller, "undrain", Undrain(node), lambda _: [item])


def _within_ns(deadline: str) -> int:
    now_ns = time.time_ns()
    try:
        within_ns = parse_begin(deadline or "0s", now_ns, UTC) - now_ns
    except ValueError as error:
        raise Refused(Problem(str(error), "deadline")) from None
    if within_ns < 0:
        raise Refused(Problem("it has passed. Leave it out to drain at once.", "deadline"))
    return within_ns
