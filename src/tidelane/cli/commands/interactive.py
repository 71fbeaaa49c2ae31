"""Commands that get into a running job."""

import os
from typing import Annotated

import typer

from tidelane.cli.commands.tokens import segment
from tidelane.cli.connecting import WorkloadName, transport
from tidelane.cli.output import AsJson, plain, print_json

commands = typer.Typer()
PANEL = "Workloads"


@commands.command("exec", rich_help_panel=PANEL, context_settings={"ignore_unknown_options": True})
def enter(
    name: WorkloadName,
    command: Annotated[
        list[str] | None, typer.Argument(help="After --, what to run. The default is a shell.")
    ] = None,
    rank: Annotated[int | None, typer.Option(help="Which gang member or replica.")] = None,
    tty: Annotated[
        bool | None, typer.Option(help="Give it a terminal. The default is to if you have one.")
    ] = None,
) -> None:
    """Run a command in a running job, with its user, variables, folder and GPUs."""
    from tidelane.cli.running_job import RunningJob
    from tidelane.cli.terminal import run_inside

    terminal = os.isatty(0) and os.isatty(1) if tty is None else tty
    raise typer.Exit(run_inside(RunningJob.named(name, rank), command or (), terminal))


@commands.command(rich_help_panel=PANEL)
def link(name: WorkloadName, as_json: AsJson = False) -> None:
    """Print a URL that signs a browser in to a job's port. Keep it to yourself."""
    found = transport().call("GET", f"/workloads/{segment(name)}/link", dict[str, str])
    if as_json:
        print_json(found)
    else:
        print(plain(found["url"]))
