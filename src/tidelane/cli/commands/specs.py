"""Commands that take or give spec files."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tidelane.cli.output import AsJson, plain, print_json
from tidelane.client.api import Client
from tidelane.model.errors import NotFound, Refused
from tidelane.model.units import counted
from tidelane.model.views import Applied

commands = typer.Typer()
PANEL = "Specs"

_FILE = typer.Option("--file", "-f", help="A spec file, a folder of them, or - for standard input.")
Files = Annotated[list[Path], _FILE]
Prune = Annotated[
    bool, typer.Option("--prune", help="Also delete what was applied before and is not in them.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before ending work.")]
Type = Annotated[str | None, typer.Argument(help="job, service, queue, node, ...")]
Name = Annotated[str | None, typer.Argument(help="The spec's name.")]


@commands.command(rich_help_panel=PANEL)
def apply(
    files: Files,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would change.")] = False,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Run finished jobs and rolled-back updates again.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Stop running jobs that changed.")
    ] = False,
    prune: Prune = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Make the cluster match spec files: all of them, or nothing if one is wrong."""
    from tidelane.cli.applying import Folder

    folder = Folder(files, send=not dry_run)
    flags = {"rerun": rerun, "replace": replace, "prune": prune}
    if not dry_run and (replace or prune or folder.has("pool")):
        _announce_endings(folder.apply(dry_run=True, **flags), ask=not yes)
    _show(folder.apply(dry_run=dry_run, **flags), as_json, " (dry run)" if dry_run else "")


@commands.command(rich_help_panel=PANEL)
def diff(
    files: Files,
    prune: Prune = False,
    exit_code: Annotated[
        bool, typer.Option("--exit-code", help="Exit with 1 if anything differs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show how spec files differ from what is applied, and what work applying them would end."""
    from tidelane.cli.applying import Folder

    differences = Folder(files, send=False).differences(prune)
    if as_json:
        print_json(differences)
    else:
        for each in differences:
            _show([each], as_json=False, suffix=" (if applied)")
            for line in each.lines():
                typer.secho(f"  {plain(line)}", fg={"+": "green", "-": "red"}.get(line[:1]))
        if not differences:
            typer.echo("Nothing differs.", err=True)
    raise typer.Exit(int(exit_code and bool(differences)))


@commands.command(rich_help_panel=PANEL)
def schema(as_json: AsJson = False) -> None:
    """Print the JSON Schema of spec files, for editors."""
    from tidelane.model.specs.schema import json_schema

    print_json(json_schema())


@commands.command(rich_help_panel=PANEL)
def validate(files: Files, as_json: AsJson = False) -> None:
    """Check spec files. It needs no server."""
    from tidelane.formats.spec_files import located, read_specs
    from tidelane.policy.admission import PolicyAdmission

    documents = read_specs(files)
    try:
        PolicyAdmission().vet([document.spec for document in documents], applied=[])
    except Refused as refusal:
        raise located(refusal, documents) from None
    specs = [document.spec.written() for document in documents]
    if as_json:
        print_json(specs)
    else:
        print(f"{counted(len(specs), 'spec')}, all valid.")


@commands.command(rich_help_panel=PANEL)
def get(type: Type = None, name: Name = None, as_json: AsJson = False) -> None:
    """Print applied specs, in a form that apply takes back."""
    specs = Client().specs(type, name)
    if as_json:
        print_json(specs)
    elif specs:
        from tidelane.formats.spec_files import to_yaml

        print(to_yaml(specs), end="")


@commands.command(rich_help_panel=PANEL)
def delete(
    type: Type = None,
    name: Name = None,
    files: Annotated[list[Path] | None, _FILE] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Remove specs, by type and name or by file. A job or service is stopped."""
    if files:
        from tidelane.formats.spec_files import read_specs

        specs = [document.spec for document in reversed(read_specs(files))]
        targets = [(spec.type, spec.name) for spec in specs]
        targets.sort(key=lambda target: target[0] not in ("job", "service"))
    elif type and name:
        targets = [(type, name)]
    else:
        raise Refused('say what to delete, like "tidelane delete service chat" or "-f FILE".')
    client, deleted, missing = Client(), list[Applied](), list[str]()
    if pools := {name for type, name in targets if type.lower().removesuffix("s") == "pool"}:
        _announce_endings(_ended_with(pools, client), ask=not yes)
    for target in targets:
        try:
            deleted += client.delete(*target)
        except NotFound as error:  # Or a delete that was cut short could never be finished.
            missing.append(str(error))
    if deleted or not missing:
        _show(deleted, as_json)
    if missing:
        raise NotFound(" ".join(missing))


def _ended_with(pools: set[str], client: Client) -> list[Applied]:
    """Own hosts go on with their work when their pool is deleted."""
    from tidelane.cli.connecting import transport
    from tidelane.model.fleet_views import PoolView

    planned = []
    for pool in transport().call("GET", "/pools", list[PoolView]):
        nodes = {machine.name for machine in pool.machines}
        if nodes and pool.name in pools and pool.provider != "hosts":
            ends = {work.name for work in client.workloads() if nodes & work.gpus.keys()}
            planned.append(Applied("pool", pool.name, "deleted", ends=sorted(ends)))
    return planned


def _show(results: list[Applied], as_json: bool, suffix: str = "") -> None:
    if as_json:
        print_json(results)
        return
    for result in results:
        ends = f", ending {', '.join(result.ends)}" if result.ends else ""
        print(plain(f"{result.type}/{result.name} {result.action}{ends}{suffix}"))
        for warning in result.warnings:
            typer.echo(f"warning: {plain(warning)}", err=True)


def _announce_endings(planned: list[Applied], ask: bool) -> None:
    ending = [result for result in planned if result.ends]
    for result in ending:
        text = f"{result.type}/{result.name} will be {result.action}, which ends running work"
        typer.echo(plain(f"{text}: {', '.join(result.ends)}"), err=True)
    if ending and ask and sys.stdin.isatty():
        typer.confirm("Go on?", abort=True, err=True)
