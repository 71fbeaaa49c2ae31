"""How commands reach the server, and complete names from it."""

from typing import Annotated

import typer

from tidelane.client.api import Client
from tidelane.client.transport import Transport
from tidelane.host.home import find_access
from tidelane.model.errors import TidelaneError


def transport() -> Transport:
    """For routes that the public client has no method for."""
    return Transport(find_access(), timeout_s=60)


def _workload_names(incomplete: str) -> list[str]:
    try:
        names = {
            workload.name for workload in Client(timeout=1).workloads(finished=True, limit=100)
        }
    except TidelaneError:
        return []
    return sorted(name for name in names if name.startswith(incomplete))


_NAME_HELP = "An id, your newest workload of that name, or owner/name."
WorkloadName = Annotated[
    str, typer.Argument(metavar="NAME", help=_NAME_HELP, autocompletion=_workload_names)
]
WorkloadNames = Annotated[
    list[str], typer.Argument(metavar="NAME...", help=_NAME_HELP, autocompletion=_workload_names)
]
OptionalWorkloadNames = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME]...", help=_NAME_HELP, autocompletion=_workload_names),
]
