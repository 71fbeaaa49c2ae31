"""The fleet's nodes."""

from fastapi import APIRouter

from tidelane.model.events import Drain, Undrain
from tidelane.model.views import NodeView
from tidelane.server.auth.audit import AuditItem
from tidelane.server.auth.roles import Admin, Viewer
from tidelane.server.context import Server
from tidelane.server.views import node_view

router = APIRouter(prefix="/api/v1/nodes", tags=["nodes"])


@router.get("")
async def nodes(server: Server, _: Viewer) -> list[NodeView]:
    return [node_view(server.state, name) for name in sorted(server.state.nodes)]


@router.post("/{node}/drain", status_code=204)
async def drain(server: Server, caller: Admin, node: str, force: bool = False) -> None:
    """Move its work elsewhere. With `force`, a node that is not responding is forgotten."""
    item = AuditItem(f"node/{node}", "done", "by force" if force else "")
    await server.audit.ask(caller, "drain", Drain(node, force=force), lambda _: [item])


@router.post("/{node}/undrain", status_code=204)
async def undrain(server: Server, caller: Admin, node: str) -> None:
    item = AuditItem(f"node/{node}", "done")
    await server.audit.ask(caller, "undrain", Undrain(node), lambda _: [item])
