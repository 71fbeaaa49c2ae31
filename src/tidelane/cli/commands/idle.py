"""The report of idle time."""

from typing import Annotated

import typer

from tidelane.cli.commands.report import AsCsv, report
from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, plain, print_json, print_table
from tidelane.model.idle_report import NOTABLE_SHARE, IdleCause, IdleReport

commands = typer.Typer()

_COLUMNS = ("cause", "share", "gpu_hours", "cost", "remedy")


@report.command()
def idle(
    window: Annotated[str, typer.Option(help="The last 5m, 1h, 24h, 7d, 30d or 1y.")] = "24h",
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Show where idle GPU time went, and the change that would win each part back."""
    found = transport().call("GET", "/reports/idle", IdleReport, query={"window": window})
    if as_json:
        print_json(found)
    elif as_csv:
        from tidelane.formats.spreadsheet import to_csv

        rows = ([getattr(cause, column) for column in _COLUMNS] for cause in found.causes)
        print(to_csv(list(_COLUMNS), rows), end="")
    elif not found.gpu_hours:
        print(f"The fleet has had no GPUs in the last {found.window}.")
    else:
        _show(found)


def _show(found: IdleReport) -> None:
    print(
        f"Of {found.gpu_hours:,.2f} GPU-hours in the last {found.window}, {found.serving:.1%} "
        f"served requests and {found.training:.1%} did training that was kept. The rest:\n"
    )
    print_table(("CAUSE", "SHARE", "GPU-HOURS", found.currency), map(_row, found.causes))
    for cause in found.causes:
        if cause.share >= NOTABLE_SHARE:
            most = f" These lost the most: {', '.join(cause.services)}." if cause.services else ""
            print(f"\n{cause.title.capitalize()}: {plain(cause.remedy + most)}")


def _row(cause: IdleCause) -> tuple[str, ...]:
    cost = "" if cause.cost is None else f"{cause.cost:,.2f}"
    return cause.title, f"{cause.share:.1%}", f"{cause.gpu_hours:,.2f}", cost
