"""One job without a file."""

import os
import re
import sys
from typing import Annotated, Any

import typer

from tidelane.cli.output import AsJson, plain, print_json
from tidelane.cli.uploading import with_snapshots
from tidelane.client.api import Client
from tidelane.model.errors import Refused
from tidelane.model.states import WorkloadState
from tidelane.model.views import WorkloadView

commands = typer.Typer()
INTERRUPTED = 130


def _option(help_: str) -> Any:
    return typer.Option(help=help_, show_default=False)


@commands.command(rich_help_panel="Workloads", context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(help="The program and its arguments.")],
    name: Annotated[str | None, _option("The default is the program's name.")] = None,
    gpu: Annotated[str | None, _option("GPUs per node: 8, 0.5 or H100:8.")] = None,
    gpu_memory: Annotated[str | None, _option("Memory per GPU, such as 30GiB.")] = None,
    cpu: Annotated[str | None, _option("Cores to book per node.")] = None,
    memory: Annotated[str | None, _option("Host memory to book per node.")] = None,
    nodes: Annotated[str | None, _option("The size of its gang: 2, or 1..4.")] = None,
    preset: Annotated[str | None, _option("A named size.")] = None,
    queue: Annotated[str | None, _option("The queue to run in.")] = None,
    priority: Annotated[int | None, _option("Higher goes first and may preempt lower.")] = None,
    max_duration: Annotated[str | None, _option("A time limit, such as 4h.")] = None,
    retries: Annotated[int | None, _option("How often to run again after a failure.")] = None,
    env: Annotated[
        list[str] | None, typer.Option("--env", "-e", help="NAME=VALUE, or NAME to pass yours on.")
    ] = None,
    image: Annotated[str | None, _option("A container image to run in.")] = None,
    upload: Annotated[
        bool | None, _option("Run in a copy of this folder. The default is where it is needed.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Print its id and return.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a command as a job in this folder, stream its log and return its exit code."""
    fields = {
        "name": name or re.sub(r"^\W+|[^\w.-]+", "", os.path.basename(command[0]))[:64] or "job",
        "run": command[0] if len(command) == 1 and " " in command[0] else command,
        "workdir": os.getcwd() if upload or not image else None,
        "env": dict(map(_variable, env)) if env else None,
        "gpu": gpu,
        "gpu_memory": gpu_memory,
        "cpu": cpu,
        "memory": memory,
        "nodes": nodes,
        "preset": preset,
        "queue": queue,
        "priority": priority,
        "max_duration": max_duration,
        "retries": retries,
        "image": image,
        "upload": upload,
    }
    client = Client()
    [spec] = with_snapshots([{k: value for k, value in fields.items() if value is not None}])
    job = client.submit(spec)
    for warning in job.warnings:
        typer.echo(f"warning: {plain(warning)}", err=True)
    if not detach:
        job = _attend(client, job, as_json)
    if as_json:
        print_json(job)
    elif detach:
        print(job.id)
    raise typer.Exit(0 if detach else exit_code_of(job))


def exit_code_of(job: WorkloadView) -> int:
    return 0 if job.state is WorkloadState.SUCCEEDED else job.exit_code or 1


def _variable(given: str) -> tuple[str, str]:
    name, equals, value = given.partition("=")
    if not equals and name not in os.environ:
        raise Refused(f"--env: {name} is not set in this shell. Write {name}=VALUE.")
    return name, value if equals else os.environ[name]


def _attend(client: Client, job: WorkloadView, as_json: bool) -> WorkloadView:
    log = sys.stderr.buffer if as_json else sys.stdout.buffer
    if job.state is WorkloadState.PENDING:
        typer.echo(plain(f"{job.name} ({job.id}) is pending: {job.reason}"), err=True)
    try:
        for chunk in client.logs(job.id, follow=True):
            log.write(chunk)
            log.flush()
    except KeyboardInterrupt:
        client.cancel(job.id)
        typer.echo(f"Cancelled {job.name}.", err=True)
        raise typer.Exit(INTERRUPTED) from None
    job = client.wait(job.id)
    if job.state is not WorkloadState.SUCCEEDED:
        typer.echo(plain(f"{job.name} {job.state}: {job.reason}"), err=True)
    return job
