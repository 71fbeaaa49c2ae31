"""The command that shows advance reservations and maintenance windows."""

import typer

from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, clock, print_json, print_table

commands = typer.Typer()
NODES_SHOWN = 4


@commands.command(rich_help_panel="Fleet")
def reservations(as_json: AsJson = False) -> None:
    """List reservations and maintenance windows, with their nodes and times."""
    from tidelane.model.reservations import ReservationView

    found = transport().call("GET", "/reservations", list[ReservationView])
    if as_json:
        print_json(found)
        return
    rows = [
        (
            each.name,
            f"queue {each.queue}" if each.queue else "maintenance",
            each.state,
            clock(each.starts_at),
            clock(each.ends_at),
            f"{each.gpus} of {each.gpus + each.missing_gpus}" if each.missing_gpus else each.gpus,
            _some(each.nodes),
            len(each.to_leave),
            each.reason,
        )
        for each in found
    ]
    head = ("NAME", "FOR", "STATE", "FROM", "UNTIL", "GPUS", "NODES", "TO-LEAVE", "REASON")
    print_table(head, rows, 'There is no reservation. Apply a spec with "type: reservation".')


def _some(nodes: list[str]) -> str:
    more = len(nodes) - NODES_SHOWN
    return ",".join(nodes[:NODES_SHOWN]) + (f" +{more}" if more > 0 else "")
