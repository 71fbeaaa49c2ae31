"""The report of energy."""

from typing import Annotated

import typer

from tidelane.cli.commands.report import AsCsv, report
from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, print_json, print_table
from tidelane.model.fleet_views import EnergyView

commands = typer.Typer()

_SOURCES = {
    "nvml": "measured by NVML (GPUs only)",
    "declared": "declared in a spec",
    "unknown": "unknown: declare idle_watts",
}


@report.command()
def energy(
    start: Annotated[
        str | None, typer.Option(help="A date or time in UTC; else this month.")
    ] = None,
    end: Annotated[str | None, typer.Option(help="The first date or time left out.")] = None,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Show the energy that nodes used and that powering them off saved."""
    query = {"start": start, "end": end}
    found = transport().call("GET", "/reports/energy", list[EnergyView], query=query)
    if as_json:
        print_json(found)
    elif as_csv:
        from tidelane.formats.spreadsheet import to_csv

        rows = (list(vars(view).values()) for view in found)
        print(to_csv(list(EnergyView.__annotations__), rows), end="")
    else:
        head = ("NODE", "KWH", "SAVED", "HOURS ON", "HOURS OFF", "SOURCE")
        print_table(head, map(_row, found), "No node has run in this time.")


def _row(view: EnergyView) -> tuple[str, ...]:
    figures = (view.kwh, view.saved_kwh, view.hours_on, view.hours_off)
    shown = ("" if figure is None else f"{figure:,.2f}" for figure in figures)
    return view.node, *shown, _SOURCES[view.source]
