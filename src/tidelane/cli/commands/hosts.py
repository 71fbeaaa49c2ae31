"""Bringing own machines into the fleet."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, print_json
from tidelane.host.listening import LOOPBACK
from tidelane.model.errors import Refused, suggestion

commands = typer.Typer()
PANEL = "Fleet"
_PASSES_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


@commands.command(rich_help_panel=PANEL)
def invite(
    node: Annotated[str, typer.Argument(help="The name that the machine is to have.")],
    pool: Annotated[str, typer.Option(help="The hosts pool that it joins.")] = "",
    as_json: AsJson = False,
) -> None:
    """Print the command that joins a machine. It works once, within an hour."""
    from tidelane.model.tickets import Ticket

    answer = transport().call("POST", "/tickets", dict[str, str], body={"node": node, "pool": pool})
    if as_json:
        print_json(answer)
    else:
        print(f"sudo tidelane join {answer['ticket']}")
    url = Ticket.parse(answer["ticket"]).url
    if urlsplit(url).hostname in (LOOPBACK, "::1", "localhost"):
        typer.echo(
            f"Only this machine can reach {url}. For others, start the server with "
            "--listen and --advertise-url, and invite again.",
            err=True,
        )


@commands.command(rich_help_panel=PANEL, context_settings=_PASSES_FLAGS_ON)
def join(
    context: typer.Context,
    words: Annotated[
        list[str],
        typer.Argument(metavar="TICKET [AGENT FLAGS]", help="A ticket, or - for standard input."),
    ],
    foreground: Annotated[
        bool,
        typer.Option("--foreground", envvar="TIDELANE_FOREGROUND", help="Install no service."),
    ] = False,
) -> None:
    """Make this machine a node: as a systemd service if run by root, else in the foreground."""
    from tidelane.agent import fabric
    from tidelane.agent.discovery import find_devices
    from tidelane.cli import systemd
    from tidelane.host.home import home, write_private
    from tidelane.model.tickets import PREFIX, Ticket

    given = next((word for word in words if word == "-" or word.startswith(PREFIX)), words[0])
    ticket = Ticket.parse(sys.stdin.read(1 << 16) if given == "-" else given)
    installs = systemd.can_install() and not foreground
    flags = [word for word in words if word != given]
    # What is wrong must show now, or the service would fail over and over, out of sight.
    options = _parsed(context, "agent", flags)
    find_devices(options["emulate_gpus"], options["no_gpus"])
    folder = Path(systemd.HOMES["agent"]) if installs else home()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_private(path := folder / f"ticket-{ticket.node}", ticket.written().encode())
    flags.append(f"--ticket-file={path}")
    if not installs:
        os.execv(sys.executable, [sys.executable, "-m", "tidelane", "agent", *flags])
    systemd.install(
        "tidelane-agent.service", systemd.unit("agent", flags, env=fabric.for_the_agent())
    )
    print(f"{ticket.node} is joining {ticket.url}. Follow it with: journalctl -fu tidelane-agent")


@commands.command(rich_help_panel="Run a cluster", context_settings=_PASSES_FLAGS_ON)
def unit(
    context: typer.Context,
    role: Annotated[str, typer.Argument(help="server, gateway or agent, and then its flags.")],
) -> None:
    """Print a systemd unit for a daemon."""
    from tidelane.cli import systemd

    if role not in systemd.HOMES:
        raise Refused(f'"{role}" is not a daemon. {suggestion(role, systemd.HOMES)}')
    _parsed(context, role, context.args)
    print(systemd.unit(role, context.args), end="")


def _parsed(context: typer.Context, role: str, flags: list[str]) -> dict[str, Any]:
    """The flags as the daemon will read them."""
    from tidelane.cli.commands import daemons

    daemon = typer.main.get_group(daemons.commands).commands[role]
    return daemon.make_context(role, list(flags), context.parent).params
