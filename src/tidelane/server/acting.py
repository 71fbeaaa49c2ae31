"""What a caller does to a named workload: checked for ownership, and written to the audit log."""

from collections.abc import Callable

from tidelane.model.events import Event
from tidelane.model.identity import Identity
from tidelane.model.records import Workload, template_of
from tidelane.model.views import WorkloadView
from tidelane.server.auth.audit import AuditItem
from tidelane.server.auth.roles import check_owns
from tidelane.server.context import Context
from tidelane.server.names import resolve, resolve_one
from tidelane.server.views import workload_view


async def act(
    server: Context, caller: Identity, action: str, name: str, event: Callable[[str], Event]
) -> WorkloadView:
    found = resolve(server, caller, name)
    check_owns(caller, target := template_of(found))
    await server.audit.ask(caller, action, event(found.id), lambda _: [audit_item(target)])
    return workload_view(server, resolve_one(server, caller, found.id))


def audit_item(target: Workload, *details: str) -> AuditItem:
    which = f"id {target.array or target.id} of {target.owner}"
    return AuditItem(f"{target.spec.type}/{target.spec.name}", "done", "; ".join((which, *details)))
