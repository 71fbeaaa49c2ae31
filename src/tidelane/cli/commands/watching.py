"""Watching the fleet, in a browser or a terminal."""

from typing import Annotated

import typer

from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, print_json
from tidelane.host.home import find_access

commands = typer.Typer()


@commands.command(rich_help_panel="Fleet")
def dashboard(as_json: AsJson = False) -> None:
    """Print a link that opens the dashboard, signed in with your token."""
    from tidelane.web import signed_in_link

    link = signed_in_link(find_access())
    print_json({"url": link}) if as_json else print(link)


@commands.command(rich_help_panel="Fleet")
def top(
    once: Annotated[bool, typer.Option("--once", help="Print one screen and end.")] = False,
    as_json: AsJson = False,
) -> None:
    """Watch GPUs, services and hand-overs. Ctrl-C ends it."""
    from tidelane.cli import top_screen
    from tidelane.model.overview import Overview

    server = transport()
    if as_json:
        print_json(server.call("GET", "/overview", Overview))
    else:
        top_screen.show(server, once)
