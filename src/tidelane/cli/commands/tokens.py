"""Commands for tokens."""

from typing import Annotated

import typer

from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, print_json
from tidelane.model.identity import Role

commands = typer.Typer()
token = typer.Typer(help="Manage tokens.", no_args_is_help=True)
commands.add_typer(token, name="token", rich_help_panel="Teams")


@token.command()
def create(
    user: Annotated[str, typer.Option(help="Whom it stands for; for an agent, the node's name.")],
    role: Annotated[Role, typer.Option(help="What it may do.")] = Role.MEMBER,
    as_json: AsJson = False,
) -> None:
    """Print a new token. It is shown this once."""
    made = transport().call("POST", "/tokens", dict[str, str], body={"user": user, "role": role})
    if as_json:
        print_json(made)
    else:
        print(made["token"])
