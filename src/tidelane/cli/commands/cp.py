"""Copying files to and from jobs."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated

import typer

from tidelane.cli.output import AsJson, plain, print_json
from tidelane.model.errors import Refused
from tidelane.model.states import FINISHED, WorkloadState
from tidelane.model.units import counted, parse_size

commands = typer.Typer()

_IN_JOB = re.compile(r"(\w[^:/]*(?:/[^:/]+)?):(.*)", re.S)


@commands.command(rich_help_panel="Workloads")
def cp(
    source: Annotated[str, typer.Argument(help="A file or folder here, or NAME:PATH in a job.")],
    destination: Annotated[str, typer.Argument(help="The other of the two.")],
    rank: Annotated[int | None, typer.Option(help="Which gang member or replica.")] = None,
    max_size: Annotated[str, typer.Option(help="The most to copy.")] = "20GiB",
    as_json: AsJson = False,
) -> None:
    """Copy files to or from a running job's workdir, or from the outputs of one that has ended."""
    from rich.filesize import decimal

    from tidelane.cli.copying import download, upload
    from tidelane.cli.running_job import RunningJob

    from_job, to_job = _IN_JOB.fullmatch(source), _IN_JOB.fullmatch(destination)
    if not (remote := from_job or to_job) or (from_job and to_job):
        raise Refused(
            'write one side as NAME:PATH, as in "tidelane cp train:model.pt .". '
            'Put "./" before a local path that has a colon.'
        )
    name, path = remote[1], PurePosixPath(remote[2])
    if path.is_absolute() or ".." in path.parts:
        raise Refused(f"{path} lies outside the job's workdir. Name a path below it.")
    try:
        max_mib = parse_size(max_size)
    except ValueError as error:
        raise Refused(f"--max-size: {error}") from None
    job = RunningJob.named(name, rank)
    if job.view.array and not name.endswith(f".{job.view.id.rpartition('.')[2]}"):
        raise Refused(f'{name} is an array. Name one of its jobs, such as "{job.view.id}".')
    is_folder = destination.endswith("/")
    if from_job:
        if is_folder:
            _make_folder(destination)
        copied = download(job, path, Path(destination), max_mib)
        if (state := job.view.state) not in {WorkloadState.RUNNING, *FINISHED}:
            stale = f"{job.view.name} is {state}, so these are the outputs of an earlier attempt"
            typer.echo(f"warning: {stale}.", err=True)
    else:
        copied = upload(job, Path(source), path, max_mib, is_folder=is_folder)
    if as_json:
        print_json(copied)
        return
    for skipped in copied.skipped:
        why = "it is a link out of the copy, or no ordinary file"
        typer.echo(f"warning: {plain(skipped)} was left out: {why}.", err=True)
    print(f"Copied {counted(copied.files, 'file')}, {decimal(copied.bytes)}.")


def _make_folder(path: str) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refused(f"cannot make {path}: {error.strerror}.") from None
