"""One job without a file."""

import os
import re
import sys
from typing import Annotated

import typer

from tidelane.cli.job_options import Begin, begin_of, option, pairs_of, sweep_of, with_settings
from tidelane.cli.output import AsJson, plain, print_json
from tidelane.cli.uploading import with_snapshots
from tidelane.client.api import Client
from tidelane.model.errors import Refused
from tidelane.model.states import WorkloadState
from tidelane.model.views import WorkloadView

commands = typer.Typer()
Words = list[str] | None
INTERRUPTED = 130
_NOT_FIELDS = ("command", "email", "webhook", "settings", "detach", "as_json")


@commands.command(rich_help_panel="Workloads", context_settings={"allow_interspersed_args": False})
def run(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(help="The program and its arguments.")],
    name: Annotated[str | None, option("The default is the program's name.")] = None,
    gpu: Annotated[str | None, option("GPUs per node: 8, 0.5 or H100:8.")] = None,
    gpu_memory: Annotated[str | None, option("Memory per GPU, such as 30GiB.")] = None,
    cpu: Annotated[str | None, option("Cores to book per node.")] = None,
    memory: Annotated[str | None, option("Host memory to book per node.")] = None,
    nodes: Annotated[str | None, option("The size of its gang: 2, or 1..4.")] = None,
    preset: Annotated[str | None, option("A named size.")] = None,
    queue: Annotated[str | None, option("The queue to run in.")] = None,
    priority: Annotated[int | None, option("Higher goes first and may preempt lower.")] = None,
    max_duration: Annotated[str | None, option("A time limit, such as 4h.")] = None,
    retries: Annotated[int | None, option("How often to run again after a failure.")] = None,
    env: Annotated[
        list[str] | None, typer.Option("--env", "-e", help="NAME=VALUE, or NAME to pass yours on.")
    ] = None,
    image: Annotated[str | None, option("A container image to run in.")] = None,
    upload: Annotated[
        bool | None, option("Run in a copy of this folder. The default is where it is needed.")
    ] = None,
    workdir: Annotated[str | None, option("Where it runs. The default is this folder.")] = None,
    outputs: Annotated[Words, option("A path to keep when it ends.", "--output")] = None,
    data: Annotated[Words, option("A data set that it reads.", "--data")] = None,
    checkpoints: Annotated[
        str | None, option("s3://bucket/prefix, through which its checkpoints follow it.")
    ] = None,
    setup: Annotated[str | None, option("A shell line that runs first.")] = None,
    secrets: Annotated[Words, option("VARIABLE=NAME of a stored secret.", "--secret")] = None,
    labels: Annotated[Words, option("KEY=VALUE.", "--label")] = None,
    volumes: Annotated[
        Words, option("SOURCE:TARGET or SOURCE:TARGET:ro, with --image.", "--volume")
    ] = None,
    shared_memory: Annotated[str | None, option("The size of /dev/shm, with --image.")] = None,
    resources: Annotated[Words, option("NAME=COUNT to book per node.", "--resource")] = None,
    selector: Annotated[
        Words, option("KEY=VALUE, a label that its nodes must have.", "--selector")
    ] = None,
    node_list: Annotated[Words, option("A node that it may run on.", "--node")] = None,
    exclude_nodes: Annotated[Words, option("A node to keep off.", "--exclude")] = None,
    exclusive: Annotated[bool | None, option("Book its nodes whole.", "--exclusive")] = None,
    within: Annotated[str | None, option("A label whose value its nodes must share.")] = None,
    prefer_within: Annotated[str | None, option("The same, if they can.")] = None,
    tier: Annotated[str | None, option("offline or online.")] = None,
    preemption: Annotated[str | None, option("suspend, evict or never.")] = None,
    offload: Annotated[str | None, option("torch, vmm, driver or none.")] = None,
    grace: Annotated[str | None, option("The time from SIGTERM to SIGKILL.")] = None,
    port: Annotated[int | None, option("A port that gets an authenticated URL.")] = None,
    idle_timeout: Annotated[str | None, option("End it after idling this long.")] = None,
    array: Annotated[str | None, option("A job for each index: 10, or 1..10.")] = None,
    sweep: Annotated[
        Words, option("NAME=A,B,C. Makes a job for each combination.", "--sweep")
    ] = None,
    array_parallel: Annotated[int | None, option("How many of those run at once.")] = None,
    array_only: Annotated[str | None, option("Only these indexes, such as 3,7-9.")] = None,
    after: Annotated[Words, option("A job that must succeed first.", "--after")] = None,
    after_any: Annotated[Words, option("A job that must end first.", "--after-any")] = None,
    after_failure: Annotated[
        Words, option("A job that must fail first.", "--after-failure")
    ] = None,
    hold: Annotated[bool | None, option("Wait for tidelane release.", "--hold")] = None,
    begin: Begin = None,
    cron: Annotated[str | None, option("Run at these times, such as '0 2 * * *'.")] = None,
    timezone: Annotated[str | None, option("That of --cron. The default is UTC.")] = None,
    email: Annotated[Words, option("Write to this address when it succeeds or fails.")] = None,
    webhook: Annotated[str | None, option("Post to this URL when it succeeds or fails.")] = None,
    settings: Annotated[
        Words, option("FIELD=VALUE, for any field, as in a spec file.", "--set")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Print its id and return.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a command as a job in this folder, stream its log and return its exit code."""
    fields = {key: value for key, value in context.params.items() if key not in _NOT_FIELDS} | {
        "name": name or re.sub(r"^\W+|[^\w.-]+", "", os.path.basename(command[0]))[:64] or "job",
        "run": command[0] if len(command) == 1 and " " in command[0] else command,
        "workdir": os.path.abspath(workdir or ".") if workdir or upload or not image else None,
        "env": dict(map(_variable, env or ())),
        "secrets": pairs_of("--secret", secrets or ()),
        "labels": pairs_of("--label", labels or ()),
        "selector": pairs_of("--selector", selector or ()),
        "resources": _counts(pairs_of("--resource", resources or ())),
        "sweep": sweep_of(sweep or []),
        "notify": {k: v for k, v in {"email": email, "webhook": webhook}.items() if v},
        "begin": begin and begin_of(begin),
    }
    given = {key: value for key, value in fields.items() if value not in (None, (), [], {})}
    client = Client()
    [spec] = with_snapshots([with_settings(given, settings) if settings else given])
    job = client.submit(spec)
    detach = detach or "cron" in spec
    for warning in job.warnings:
        typer.echo(f"warning: {plain(warning)}", err=True)
    if not detach:
        job = _attend(client, job, as_json)
    if as_json:
        print_json(job)
    elif detach:
        print(job.array or job.id)
    raise typer.Exit(0 if detach else exit_code_of(job))


def exit_code_of(job: WorkloadView) -> int:
    return 0 if job.state is WorkloadState.SUCCEEDED else job.exit_code or 1


def _variable(given: str) -> tuple[str, str]:
    name, equals, value = given.partition("=")
    if not equals and name not in os.environ:
        raise Refused(f"--env: {name} is not set in this shell. Write {name}=VALUE.")
    return name, value if equals else os.environ[name]


def _counts(pairs: dict[str, str]) -> dict[str, int | str]:
    return {name: int(count) if count.isdecimal() else count for name, count in pairs.items()}


def _attend(client: Client, job: WorkloadView, as_json: bool) -> WorkloadView:
    log = sys.stderr.buffer if as_json else sys.stdout.buffer
    if job.state is WorkloadState.PENDING:
        typer.echo(plain(f"{job.name} ({job.id}) is pending: {job.reason}"), err=True)
    try:
        for chunk in client.logs(job.array or job.id, follow=True):
            log.write(chunk)
            log.flush()
    except KeyboardInterrupt:
        client.cancel(job.array or job.id)
        typer.echo(f"Cancelled {job.name}.", err=True)
        raise typer.Exit(INTERRUPTED) from None
    job = client.wait(job.array or job.id)
    if job.state is not WorkloadState.SUCCEEDED:
        typer.echo(plain(f"{job.name} {job.state}: {job.reason}"), err=True)
    return job
