"""Commands for the keys with which callers open services."""

from typing import Annotated

import typer

from tidelane.cli.commands.tokens import PANEL, expiry, seconds_of, segment
from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, plain, print_json, print_table

commands = typer.Typer()
key = typer.Typer(help="Manage the keys of those who call services.", no_args_is_help=True)
commands.add_typer(key, name="key", rich_help_panel=PANEL)


@key.command()
def create(
    name: Annotated[str, typer.Argument(help="What reports call it.")],
    service: Annotated[list[str], typer.Option(help="A service that it opens. Repeat for more.")],
    rpm: Annotated[int | None, typer.Option(help="Its limit in requests a minute.")] = None,
    tpm: Annotated[int | None, typer.Option(help="Its limit in tokens a minute.")] = None,
    expires: Annotated[str, typer.Option(help="A duration, or never.")] = "never",
    as_json: AsJson = False,
) -> None:
    """Print a new key, which opens these services and nothing else. It is shown this once."""
    from tidelane.model.team_views import NewKey

    if expires != "never":
        seconds_of("--expires", expires)
    body = {"name": name, "services": service, "rpm": rpm, "tpm": tpm, "expires": expires}
    made = transport().call("POST", "/keys", NewKey, body=body)
    if as_json:
        print_json(made)
    else:
        print(made.key)


@key.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """List your keys or, for an admin, everyone's."""
    from tidelane.model.team_views import KeyView

    found = transport().call("GET", "/keys", list[KeyView])
    if as_json:
        print_json(found)
        return
    rows = (
        (k.name, k.owner, ",".join(k.services), k.rpm, k.tpm, expiry(k.expires_at)) for k in found
    )
    print_table(("NAME", "OWNER", "SERVICES", "RPM", "TPM", "EXPIRES"), rows, "You have no key.")


@key.command()
def revoke(
    name: Annotated[str, typer.Argument(help="Its name, or OWNER/NAME for another user's.")],
    as_json: AsJson = False,
) -> None:
    """Refuse every new request that comes with a key."""
    from tidelane.model.team_views import KeyView

    revoked = transport().call("DELETE", f"/keys/{segment(name)}", KeyView)
    if as_json:
        print_json(revoked)
    else:
        print(plain(f"key {revoked.name} revoked"))
