"""The long-lived processes: all together, or each by itself."""

import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from tidelane.host.listening import LOOPBACK, Listening
from tidelane.model.errors import Refused
from tidelane.model.units import SECOND, parse_duration

commands = typer.Typer()
PANEL = "Run a cluster"
SERVER_PORT = 7420
GATEWAY_PORT = SERVER_PORT + 1

Port = Annotated[int, typer.Option(min=0, max=65534, help="The port; 0 picks a free one.")]
Listen = Annotated[str, typer.Option(metavar="HOST", help="The address to listen on.")]
Advertise = Annotated[
    str | None, typer.Option(metavar="URL", help="How others reach this process.")
]
Cert = Annotated[Path | None, typer.Option(help="A PEM certificate, to serve HTTPS.")]
Key = Annotated[Path | None, typer.Option(help="The certificate's key.")]
Database = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar="TIDELANE_DATABASE", help="The default is SQLite in the state folder."
    ),
]
NodeName = Annotated[str | None, typer.Option(help="The node's name; the default is the host's.")]
Emulate = Annotated[
    str | None,
    typer.Option(metavar="MODEL:COUNT", help="Book these GPUs while the processes run on the CPU."),
]
NoGpus = Annotated[bool, typer.Option("--no-gpus", help="Do not look for NVIDIA GPUs.")]


@commands.command(rich_help_panel=PANEL)
def up(
    port: Port = SERVER_PORT,
    emulate_gpus: Emulate = None,
    no_gpus: NoGpus = False,
    name: NodeName = None,
    listen: Listen = LOOPBACK,
    advertise_url: Advertise = None,
    tls_cert: Cert = None,
    tls_key: Key = None,
    database: Database = None,
) -> None:
    """Run a server, a gateway (on the next port) and this machine's agent, in the foreground."""
    from tidelane.agent.discovery import find_devices
    from tidelane.host.supervisor import Supervisor

    find_devices(emulate_gpus, no_gpus)
    listening = _flags(listen=listen, tls_cert=tls_cert, tls_key=tls_key)
    supervisor = Supervisor(
        server=[*listening, *_flags(port=port, advertise_url=advertise_url)],
        gateway=[*listening, *_flags(port=port and port + 1)],
        agent=_flags(name=name, emulate_gpus=emulate_gpus) + ["--no-gpus"] * no_gpus,
        server_env={"TIDELANE_DATABASE": database} if database else {},
    )
    raise typer.Exit(supervisor.run_in_foreground())


@commands.command(rich_help_panel=PANEL)
def server(
    port: Port = SERVER_PORT,
    database: Database = None,
    listen: Listen = LOOPBACK,
    advertise_url: Advertise = None,
    tls_cert: Cert = None,
    tls_key: Key = None,
) -> None:
    """Run the scheduler and its API."""
    from tidelane.host.daemon import run_daemon
    from tidelane.server.main import serve

    run_daemon(serve(Listening(port, listen, advertise_url, tls_cert, tls_key), database))


@commands.command(rich_help_panel=PANEL)
def gateway(
    port: Port = GATEWAY_PORT,
    listen: Listen = LOOPBACK,
    advertise_url: Advertise = None,
    tls_cert: Cert = None,
    tls_key: Key = None,
    workers: Annotated[
        int, typer.Option(min=1, max=256, help="Processes that share the port; one for each core.")
    ] = 1,
    shutdown_delay: Annotated[
        str,
        typer.Option(
            metavar="DURATION", help="How long it goes on serving after it fails its readiness."
        ),
    ] = "0s",
    drain_timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long it then waits for requests to end.")
    ] = "15m",
    access_log: Annotated[
        Path | None,
        typer.Option(envvar="TIDELANE_ACCESS_LOG", help="A file for one JSON line per request."),
    ] = None,
    picker_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Also be Envoy's endpoint picker, here.")
    ] = None,
    picker_listen: Annotated[
        str, typer.Option(help="The picker's address. Only Envoy may be able to reach it.")
    ] = LOOPBACK,
) -> None:
    """Route requests to the replicas of services."""
    from importlib.util import find_spec

    from tidelane.gateway.main import Options, run

    if picker_port and not find_spec("xds"):
        raise Refused('--picker-port needs gRPC. Install Tidelane with its extra "envoy".')
    run(
        Options(
            Listening(port, listen, advertise_url, tls_cert, tls_key),
            workers=workers,
            shutdown_delay_s=_seconds("--shutdown-delay", shutdown_delay),
            drain_timeout_s=_seconds("--drain-timeout", drain_timeout),
            access_log=access_log,
            picker_port=picker_port,
            picker_host=picker_listen,
        )
    )


def _seconds(flag: str, duration: str) -> float:
    try:
        return parse_duration(duration) / SECOND
    except ValueError as error:
        raise Refused(f"{flag}: {error}") from None


@commands.command(rich_help_panel=PANEL)
def agent(
    name: NodeName = None,
    emulate_gpus: Emulate = None,
    no_gpus: NoGpus = False,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A node label.")
    ] = None,
    pool: Annotated[str, typer.Option(help="The pool that lent this node.")] = "",
    expires_at: Annotated[
        float | None, typer.Option(help="When this node is taken back, in seconds since 1970.")
    ] = None,
    spot_notices: Annotated[
        str | None,
        typer.Option(
            metavar="CLOUD", help="Drain this node when that cloud's metadata service gives notice."
        ),
    ] = None,
    ticket_file: Annotated[
        Path | None,
        typer.Option(help="A file with a ticket to join by. TIDELANE_TICKET may hold one instead."),
    ] = None,
    cache_dir: Annotated[
        Path | None,
        typer.Option(envvar="TIDELANE_CACHE_DIR", help="Where copies of data sets are kept."),
    ] = None,
    cache_size: Annotated[
        str | None,
        typer.Option(
            envvar="TIDELANE_CACHE_SIZE",
            metavar="SIZE",
            help="The room for those copies. The default is half of their disk.",
        ),
    ] = None,
    port: Port = 0,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST",
            help="The address to listen on: loopback or, with a ticket, the one facing the server.",
        ),
    ] = None,
    advertise_url: Advertise = None,
    tls_cert: Cert = None,
    tls_key: Key = None,
) -> None:
    """Run this machine's jobs and replicas. Gateways reach the replicas at its port."""
    from tidelane.agent.main import AgentOptions, serve
    from tidelane.agent.registration import address_toward
    from tidelane.agent.spot_notices import reader_for
    from tidelane.formats.text import read_text
    from tidelane.host.daemon import run_daemon
    from tidelane.model.tickets import Ticket
    from tidelane.model.units import NEVER, SECOND, parse_size

    if bare := [pair for pair in label or () if "=" not in pair]:
        raise Refused(f'--label: "{bare[0]}" has no value. Write it like site=lab.')
    try:
        cache_mib = None if cache_size is None else parse_size(cache_size)
    except ValueError as error:
        raise Refused(f"--cache-size: {error}") from None
    written = read_text(ticket_file, 1 << 16) if ticket_file else os.environ.get("TIDELANE_TICKET")
    ticket = Ticket.parse(written) if written else None
    listen = listen or (address_toward(ticket.url) if ticket else LOOPBACK)
    options = AgentOptions(
        name=name or (ticket.node if ticket else socket.gethostname()),
        ticket=ticket,
        listening=Listening(port, listen, advertise_url, tls_cert, tls_key),
        emulate_gpus=emulate_gpus,
        without_gpus=no_gpus,
        cache_dir=cache_dir,
        cache_mib=cache_mib,
        labels=tuple(sorted(dict(pair.split("=", 1) for pair in label or ()).items())),
        pool=pool or (ticket.pool if ticket else ""),
        expires_ns=NEVER if expires_at is None else int(expires_at * SECOND),
        read_notice=reader_for(spot_notices) if spot_notices else None,
    )
    run_daemon(serve(options))


def _flags(**values: object) -> list[str]:
    return [f"--{k.replace('_', '-')}={value}" for k, value in values.items() if value is not None]
