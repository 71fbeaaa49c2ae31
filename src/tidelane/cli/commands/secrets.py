"""Commands for secrets. A value is never an argument, which others on the machine could see."""

import getpass
import sys
from pathlib import Path
from typing import Annotated

import typer

from tidelane.cli.commands.tokens import PANEL, segment
from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, clock, plain, print_json, print_table
from tidelane.model.errors import Refused

commands = typer.Typer()
secret = typer.Typer(help="Manage values that only your workloads see.", no_args_is_help=True)
commands.add_typer(secret, name="secret", rich_help_panel=PANEL)

Name = Annotated[str, typer.Argument(help="The secret's name.")]
User = Annotated[str | None, typer.Option(help="For an admin: whose secret it is.")]


@secret.command("set")
def set_secret(
    name: Name,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="Read it here, not from standard input.")
    ] = None,
    user: User = None,
) -> None:
    """Store a secret. A spec asks for it with "secrets: {VARIABLE: NAME}"."""
    from tidelane.formats.text import MIB, read_text

    if file is None and sys.stdin.isatty():
        value = getpass.getpass("Value: ")
    else:
        value = read_text(file or Path("-"), MIB).removesuffix("\n")
    if not value:
        raise Refused("the value is empty. Give it on standard input, or with --file.")
    path = f"/secrets/{segment(name)}"
    transport().call("PUT", path, bytes, query={"user": user}, body={"value": value})
    print(f"secret/{plain(name)} set")


@secret.command("list")
def list_secrets(as_json: AsJson = False) -> None:
    """List the names of your secrets or, for an admin, of everyone's."""
    from tidelane.model.team_views import SecretView

    found = transport().call("GET", "/secrets", list[SecretView])
    if as_json:
        print_json(found)
        return
    rows = ((each.name, each.owner, clock(each.updated_at)) for each in found)
    print_table(("NAME", "OWNER", "UPDATED"), rows, 'There is none. Try "tidelane secret set".')


@secret.command()
def delete(name: Name, user: User = None) -> None:
    """Remove a secret. Work that needs it can no longer start."""
    transport().call("DELETE", f"/secrets/{segment(name)}", bytes, query={"user": user})
    print(f"secret/{plain(name)} deleted")
