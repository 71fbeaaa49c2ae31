"""Commands for a service's revisions."""

import time
from typing import Annotated

import typer

from tidelane.cli.commands.tokens import segment
from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, clock, plain, print_facts, print_json, print_table
from tidelane.model.views import Applied, RevisionView, RolloutView

POLL_EVERY_S = 0.5

commands = typer.Typer()
rollout = typer.Typer(help="Follow and undo updates of a service.", no_args_is_help=True)
commands.add_typer(rollout, name="rollout", rich_help_panel="Specs")

Name = Annotated[str, typer.Argument(help="The service's name, owner/name or id.")]


@rollout.command()
def status(
    name: Name,
    watch: Annotated[
        bool,
        typer.Option(
            "--watch", "-w", help="Wait for its end. Exit with 1 if it failed or was rolled back."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show where a service's update stands."""
    server = transport()
    view = server.call("GET", _path(name), RolloutView)
    while watch and view.state in ("progressing", "watching"):
        time.sleep(POLL_EVERY_S)
        view = server.call("GET", _path(name), RolloutView)
    if as_json:
        print_json(view)
    else:
        shares = (f"{percent}% to revision {each}" for each, percent in view.weights.items())
        print_facts(
            {
                "Revision": view.revision,
                "State": view.state,
                "Reason": view.reason,
                "Ready": f"{view.updated_replicas} of this revision, {view.old_replicas} of others",
                "Requests": ", ".join(shares),
            }
        )
    raise typer.Exit(int(watch and view.state != "complete"))


@rollout.command()
def history(name: Name, as_json: AsJson = False) -> None:
    """List a service's revisions. With --json, its owner also gets their specs."""
    found = transport().call("GET", f"{_path(name)}/history", list[RevisionView])
    if as_json:
        print_json(found)
    else:
        rows = (
            (r.revision, r.state, clock(r.created_at), ",".join(r.changed), r.reason) for r in found
        )
        print_table(("REVISION", "STATE", "CREATED", "CHANGED", "REASON"), rows)


@rollout.command()
def undo(
    name: Name,
    to_revision: Annotated[
        int | None, typer.Option(min=1, help="The default is the last one that worked.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Go back to an earlier revision of a service."""
    query = {"to_revision": to_revision} if to_revision else None
    result = transport().call("POST", f"{_path(name)}/undo", Applied, query=query)
    if as_json:
        print_json(result)
    else:
        done = "unchanged" if result.action == "unchanged" else "rolled back"
        print(plain(f"service/{result.name} {done}"))
        for warning in result.warnings:
            typer.echo(f"warning: {plain(warning)}", err=True)


def _path(name: str) -> str:
    return f"/workloads/{segment(name)}/rollout"
