"""A Slurm script as a job."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tidelane.cli.commands.run import exit_code_of
from tidelane.cli.output import plain, print_json
from tidelane.client.api import Client
from tidelane.model.errors import NotFound, Refused
from tidelane.model.views import WorkloadView

commands = typer.Typer()
MAX_SCRIPT_BYTES = 1 << 20


# Slurm's options are read by Slurm's rules, so Typer hands over every word.
@commands.command(
    rich_help_panel="Workloads",
    add_help_option=False,
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
)
def sbatch(
    context: typer.Context,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="SCRIPT [ARGUMENT]...", show_default=False)
    ] = None,
) -> None:
    """Run a Slurm script as a job. Slurm's options go before the script and override its header.

    \b
    --dry-run             Print the job's spec and stop. It needs no server.
    --json                Print JSON.
    --queue NAME          The queue to run in.
    --selector KEY=VALUE  A label that its nodes must have.
    """
    from tidelane.formats.sbatch.job import read_job
    from tidelane.formats.sbatch.options import from_command_line
    from tidelane.formats.text import place_of, read_text

    given, rest = from_command_line(words or [])
    flags = {option.name: option.value for option in given}
    if "help" in flags or "usage" in flags:
        typer.echo(context.get_help())
        return
    if "wrap" in flags:
        if rest:
            raise Refused(f"--wrap stands for a script, so remove {rest[0]!r} or quote it.")
        script, source = f"#!/bin/sh\n{flags['wrap']}\n", "wrap"
    elif rest or not sys.stdin.isatty():
        path = Path(rest[0] if rest else "-")
        script, source = read_text(path, MAX_SCRIPT_BYTES), place_of(path)
    else:
        raise Refused('there is no script. Name one, or write --wrap "COMMAND".')
    job = read_job(script, source, given, rest[1:], os.environ)
    _warn(*job.warnings)
    if late := [word for word in rest[1:] if word in ("--dry-run", "--json")]:
        _warn(f"{late[0]} goes to the script. If it is meant for sbatch, put it before {rest[0]}.")
    if "dry-run" in job.options or "test-only" in job.options:
        _print_spec(job.spec, "json" in flags)
        return
    inherited, held = job.inherited(os.environ)
    if held:
        _warn(f"not passing on {', '.join(held)}. To do so, add --export=ALL,{held[0]}.")
    env = {**inherited, "SLURM_SUBMIT_DIR": os.getcwd(), **job.spec.get("env", {})}
    client, spec = Client(), {**job.spec, "env": env}
    if job.singleton:
        spec["after_any"] = [*spec.get("after_any", ()), *_namesakes(client, spec["name"])]
    submitted = client.submit(spec)
    _warn(*submitted.warnings)
    id_ = submitted.array or submitted.id
    if not ("json" in flags or "quiet" in job.options):
        print(id_ if "parsable" in job.options else f"Submitted batch job {id_}", flush=True)
    if "wait" in job.options:
        submitted = _worst(client, client.wait(id_))
    if "json" in flags:
        print_json(submitted)
    raise typer.Exit(exit_code_of(submitted) if "wait" in job.options else 0)


def _warn(*warnings: str) -> None:
    for warning in warnings:
        typer.echo(f"warning: {plain(warning)}", err=True)


def _print_spec(spec: dict[str, Any], as_json: bool) -> None:
    from ruamel.yaml.scalarstring import LiteralScalarString

    from tidelane.formats.spec_files import to_yaml

    if as_json:
        print_json(spec)
    else:
        print(to_yaml([spec | {"run": LiteralScalarString(spec["run"])}]), end="")


def _worst(client: Client, ended: WorkloadView) -> WorkloadView:
    """For an array, Slurm returns the highest exit code of its jobs."""
    if not (ended.array and exit_code_of(ended)):
        return ended
    jobs = client.workloads(finished=True)
    return max([ended, *(job for job in jobs if job.array == ended.array)], key=exit_code_of)


def _namesakes(client: Client, name: str) -> list[str]:
    try:
        owner = client.describe(name).owner
    except NotFound:
        return []
    jobs = (w for w in client.workloads() if w.owner == owner and w.type == "job")
    named = (w for w in jobs if (w.name.rpartition(".")[0] if w.array else w.name) == name)
    return sorted({job.array or job.id for job in named})
