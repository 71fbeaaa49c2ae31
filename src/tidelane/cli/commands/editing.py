"""Commands for changing one's mind about a job."""

from typing import Annotated

import typer

from tidelane.cli.acting import for_each, show
from tidelane.cli.connecting import WorkloadName, WorkloadNames
from tidelane.cli.job_options import Begin, begin_of, option
from tidelane.cli.output import AsJson
from tidelane.client.api import Client
from tidelane.model.errors import Refused

commands = typer.Typer()
PANEL = "Workloads"


@commands.command(rich_help_panel=PANEL)
def edit(
    name: WorkloadName,
    priority: Annotated[int | None, option("Higher goes first and may preempt lower.")] = None,
    queue: Annotated[str | None, option("Another queue, until it has started.")] = None,
    max_duration: Annotated[str | None, option("A time limit such as 4h, or none.")] = None,
    begin: Begin = None,
    retries: Annotated[int | None, option("How often to run again after a failure.")] = None,
    as_json: AsJson = False,
) -> None:
    """Change a job or an array in place. It keeps its id, its age and its dependants."""
    given = {
        "priority": priority,
        "queue": queue,
        "max_duration": max_duration,
        "begin": begin and begin_of(begin),
        "retries": retries,
    }
    fields = {field: value for field, value in given.items() if value is not None}
    if not fields:
        raise Refused('there is nothing to change. Add an option such as "--priority 5".')
    removed = {"max_duration": None} if max_duration == "none" else {}
    show(Client().edit(name, **{**fields, **removed}), as_json)


@commands.command(rich_help_panel=PANEL)
def hold(name: WorkloadNames, as_json: AsJson = False) -> None:
    """Keep jobs from starting until they are released. One that runs goes on."""
    for_each(name, Client().hold, as_json)


@commands.command(rich_help_panel=PANEL)
def release(name: WorkloadNames, as_json: AsJson = False) -> None:
    """Let jobs that are on hold start."""
    for_each(name, Client().release, as_json)


@commands.command(rich_help_panel=PANEL)
def rerun(
    name: WorkloadName,
    whole: Annotated[bool, typer.Option("--all", help="Also the jobs that succeeded.")] = False,
    as_json: AsJson = False,
) -> None:
    """Submit a job that has ended again. Of an array, only the jobs that did not succeed."""
    show(Client().rerun(name, whole=whole), as_json)
