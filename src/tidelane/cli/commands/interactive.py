"""Commands that get into a running job."""

import os
import re
import shlex
import sys
from contextlib import suppress
from typing import Annotated

import typer

from tidelane.cli.commands.tokens import segment
from tidelane.cli.connecting import WorkloadName, transport
from tidelane.cli.output import AsJson, plain, print_json
from tidelane.model.errors import Refused, TidelaneError

commands = typer.Typer()
PANEL = "Workloads"
SSH_SUFFIX = ".tidelane"
Rank = Annotated[int | None, typer.Option(help="Which gang member or replica.")]


@commands.command("exec", rich_help_panel=PANEL, context_settings={"ignore_unknown_options": True})
def enter(
    name: WorkloadName,
    command: Annotated[
        list[str] | None, typer.Argument(help="After --, what to run. The default is a shell.")
    ] = None,
    rank: Rank = None,
    tty: Annotated[
        bool | None, typer.Option(help="Give it a terminal. The default is to if you have one.")
    ] = None,
) -> None:
    """Run a command in a running job, with its user, variables, folder and GPUs."""
    from tidelane.cli.running_job import RunningJob
    from tidelane.cli.terminal import run_inside

    terminal = os.isatty(0) and os.isatty(1) if tty is None else tty
    raise typer.Exit(run_inside(RunningJob.named(name, rank), command or (), terminal))


@commands.command("port-forward", rich_help_panel=PANEL)
def port_forward(
    name: WorkloadName,
    ports: Annotated[
        list[str], typer.Argument(help="PORT, LOCAL:PORT, or :PORT for any free port here.")
    ],
    rank: Rank = None,
    address: Annotated[str, typer.Option(help="Where to listen.")] = "127.0.0.1",
) -> None:
    """Forward ports of this machine to those of a running job, until Ctrl-C."""
    import asyncio

    from tidelane.cli.forwarding import forward
    from tidelane.cli.running_job import RunningJob

    pairs, job = list(map(_port_pair, ports)), RunningJob.named(name, rank)
    job.check_reachable()
    with suppress(KeyboardInterrupt):
        asyncio.run(forward(job, address, pairs))


def _port_pair(given: str) -> tuple[int, int]:
    if found := re.fullmatch(r"(?:(\d{0,5}):)?(\d{1,5})", given):
        local, remote = int(found[2] if found[1] is None else found[1] or 0), int(found[2])
        if remote and max(local, remote) < 1 << 16:
            return local, remote
    raise Refused(f'"{given}" is not a port. Write 8888, or 9000:8888 for another one here.')


@commands.command(rich_help_panel=PANEL, context_settings={"ignore_unknown_options": True})
def ssh(
    name: WorkloadName,
    arguments: Annotated[
        list[str] | None, typer.Argument(help="After --, options for ssh and a command.")
    ] = None,
    rank: Rank = None,
    stdio: Annotated[bool, typer.Option("--stdio", help="Be ssh's ProxyCommand.")] = False,
) -> None:
    """Enter a running job with OpenSSH. The job needs no sshd and no key."""
    from tidelane.cli.running_job import RunningJob

    job = RunningJob.named(name.removesuffix(SSH_SUFFIX), rank)
    if stdio:
        import asyncio

        from tidelane.cli.ssh_server import serve_on_standard_streams

        asyncio.run(serve_on_standard_streams(job))
        return
    options = (f"-o{option}={value}" for option, value in _ssh_options(rank).items())
    try:
        os.execvp("ssh", ["ssh", *options, job.view.id + SSH_SUFFIX, *(arguments or ())])
    except FileNotFoundError:
        raise TidelaneError('there is no ssh. Install OpenSSH, or use "tidelane exec".') from None


@commands.command("ssh-config", rich_help_panel=PANEL)
def ssh_config() -> None:
    """Print lines for ~/.ssh/config that make each job a host, NAME.tidelane."""
    print(f"Host *{SSH_SUFFIX}")
    for option, value in _ssh_options(None).items():
        print(f"    {option} {value}")


def _ssh_options(rank: int | None) -> dict[str, str]:
    """SSH runs only between two processes of this machine, so there is no host key to check."""
    # An editor may start ssh with another PATH, and in any folder.
    proxy = [sys.executable, "-P", "-m", "tidelane", "ssh", "--stdio"]
    proxy += [] if rank is None else [f"--rank={rank}"]
    return {
        "ProxyCommand": shlex.join(proxy).replace("%", "%%") + " '%n'",
        "StrictHostKeyChecking": "no",
        "UserKnownHostsFile": os.devnull,
        "LogLevel": "ERROR",
    }


@commands.command(rich_help_panel=PANEL)
def link(name: WorkloadName, as_json: AsJson = False) -> None:
    """Print a URL that signs a browser in to a job's port. Keep it to yourself."""
    found = transport().call("GET", f"/workloads/{segment(name)}/link", dict[str, str])
    if as_json:
        print_json(found)
    else:
        print(plain(found["url"]))
