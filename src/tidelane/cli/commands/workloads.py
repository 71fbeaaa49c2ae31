"""Commands that look at workloads and act on them."""

import sys
from functools import partial
from typing import Annotated

import typer

from tidelane.cli.acting import for_each, show, show_all
from tidelane.cli.commands.run import exit_code_of
from tidelane.cli.connecting import OptionalWorkloadNames, WorkloadName
from tidelane.cli.job_options import option, pairs_of
from tidelane.cli.output import (
    AsJson,
    age,
    clock,
    gpus_text,
    plain,
    print_facts,
    print_json,
    print_table,
)
from tidelane.client.api import Client
from tidelane.model.errors import Refused
from tidelane.model.units import SECOND, parse_duration
from tidelane.model.views import WorkloadView

commands = typer.Typer()
PANEL = "Workloads"


@commands.command(rich_help_panel=PANEL)
def ps(
    finished: Annotated[bool, typer.Option("--all", "-a", help="Show finished ones too.")] = False,
    limit: Annotated[int, typer.Option(help="How many finished ones, at most.")] = 10_000,
    as_json: AsJson = False,
) -> None:
    """List jobs and services."""
    workloads = Client().workloads(finished=finished, limit=limit)
    if as_json:
        print_json(workloads)
        return
    rows = (
        (
            w.id,
            w.name,
            w.owner,
            w.queue,
            w.state,
            gpus_text(w.gpus, w.emulated),
            age(w.submitted_at),
            _note(w),
        )
        for w in workloads
    )
    head = ("ID", "NAME", "OWNER", "QUEUE", "STATE", "GPUS", "AGE", "NOTE")
    print_table(head, rows, 'Nothing is running. Try "tidelane run -- echo hello".')


@commands.command(rich_help_panel=PANEL)
def describe(name: WorkloadName, as_json: AsJson = False) -> None:
    """Show a workload's state, spec and timeline."""
    workload = Client().describe(name)
    if as_json:
        print_json(workload)
        return
    pauses = (
        f"{workload.pauses}, {workload.paused_seconds:.1f}s in all" if workload.pauses else None
    )
    print_facts(
        {
            "Name": f"{workload.owner}/{workload.name} ({workload.type} {workload.id})",
            "State": workload.state,
            "Reason": workload.reason,
            "Queue": workload.queue,
            "Sweep": " ".join(f"{k}={v}" for k, v in workload.sweep_values.items()) or None,
            "GPUs": gpus_text(workload.gpus, workload.emulated),
            "URL": workload.url,
            "Ready": workload.ready,
            "Exit code": workload.exit_code,
            "Restarts": workload.restarts or None,
            "Pauses": pauses,
        }
    )
    if workload.spec:
        print()
        print_facts(workload.spec)
    print()
    rows = (
        (clock(e.time), e.event, e.workload, gpus_text(e.gpus), e.reason) for e in workload.events
    )
    print_table(("TIME", "EVENT", "WORKLOAD", "GPUS", "REASON"), rows)


@commands.command(rich_help_panel=PANEL)
def why(name: WorkloadName, as_json: AsJson = False) -> None:
    """Say what holds a workload up, and what would change that."""
    explanation = Client().why(name)
    if as_json:
        print_json(explanation)
        return
    because = f": {explanation.reason}" if explanation.reason else ""
    print(plain(f"{explanation.name} is {explanation.state}{because}."))
    for remedy in explanation.remedies:
        print(f"  - {plain(remedy)}")
    if explanation.expected_start_at:
        print(f"It should start by {clock(explanation.expected_start_at)}.")


@commands.command(rich_help_panel=PANEL)
def logs(
    name: WorkloadName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
    rank: Annotated[int | None, typer.Option(help="Only this gang member or replica.")] = None,
) -> None:
    """Print a workload's output."""
    for chunk in Client().logs(name, follow=follow, rank=rank):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


@commands.command(rich_help_panel=PANEL)
def wait(
    name: WorkloadName,
    timeout: Annotated[
        str | None, typer.Option(help="Give up after this long, such as 10m.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Wait for a job to end, and return its exit code."""
    try:
        written = (
            f"{timeout}s" if timeout and timeout[-1].isdigit() and ":" not in timeout else timeout
        )
        seconds = parse_duration(written) / SECOND if written else None
    except ValueError as error:
        raise Refused(f"--timeout: {error}") from None
    job = Client().wait(name, timeout=seconds)
    show(job, as_json)
    raise typer.Exit(exit_code_of(job))


@commands.command(rich_help_panel=PANEL)
def cancel(
    name: OptionalWorkloadNames = None,
    force: Annotated[bool, typer.Option("--force", help="Kill at once, without grace.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="All your jobs.")] = False,
    match: Annotated[str | None, option("Your jobs with a name like 'sweep-*'.")] = None,
    queue: Annotated[str | None, option("Your jobs in this queue.")] = None,
    state: Annotated[str | None, option("Your jobs that are pending, or started.")] = None,
    label: Annotated[list[str] | None, option("Your jobs with this KEY=VALUE.")] = None,
    owner: Annotated[str | None, option("For admins: this user's jobs, or '*' for all.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what matches.")] = False,
    as_json: AsJson = False,
) -> None:
    """Stop workloads for good: those named, or the jobs that match every filter given.

    Unless there is exactly one name, --json prints a list.
    """
    given = {"name": match, "queue": queue, "state": state, "owner": owner}
    filters: dict[str, object] = {key: value for key, value in given.items() if value is not None}
    if label:
        filters["labels"] = pairs_of("--label", label)
    if "" in filters.values():
        raise Refused("a filter is empty. Give it a value, or leave it out.")
    if name and (filters or everything or dry_run):
        raise Refused("names do not go with filters or --dry-run. Try --match NAME.")
    if name:
        for_each(name, partial(Client().cancel, force=force), as_json)
    elif filters or everything:
        jobs = Client().cancel_jobs(**filters, force=force, dry_run=dry_run)
        show_all(jobs, as_json)
        if not jobs:
            typer.echo("No job matches.", err=True)
    else:
        raise Refused("there is nothing to cancel. Give a name, a filter, or --all.")


@commands.command(rich_help_panel=PANEL)
def pause(name: WorkloadName, as_json: AsJson = False) -> None:
    """Stop a job's processes until it is resumed. It keeps its GPUs."""
    show(Client().pause(name), as_json)


@commands.command(rich_help_panel=PANEL)
def resume(name: WorkloadName, as_json: AsJson = False) -> None:
    """Let a paused job go on."""
    show(Client().resume(name), as_json)


def _note(workload: WorkloadView) -> str:
    ready = "" if workload.ready is None else f"{workload.ready} ready "
    serving = f"{ready}at {workload.url}" if workload.url else ""
    return "; ".join(part for part in (serving, workload.reason) if part)
