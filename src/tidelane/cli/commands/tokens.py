"""Commands for tokens, and for what their holders did."""

import time
from typing import Annotated
from urllib.parse import quote

import typer

from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, clock, plain, print_facts, print_json, print_table
from tidelane.model.errors import Refused
from tidelane.model.identity import Role
from tidelane.model.units import SECOND, parse_duration

commands = typer.Typer()
PANEL = "Teams"
token = typer.Typer(help="Manage tokens.", no_args_is_help=True)
commands.add_typer(token, name="token", rich_help_panel=PANEL)


@token.command()
def create(
    user: Annotated[str, typer.Option(help="Whom it stands for; for an agent, the node's name.")],
    role: Annotated[Role, typer.Option(help="What it may do.")] = Role.MEMBER,
    group: Annotated[list[str] | None, typer.Option(help="A group that the user is in.")] = None,
    expires: Annotated[
        str | None, typer.Option(help="A duration, or never. For a person the default is 90d.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a new token. It is shown this once."""
    from tidelane.model.team_views import NewToken

    if expires not in (None, "never"):
        seconds_of("--expires", expires)
    body = {"user": user, "role": role, "groups": group or [], "expires": expires}
    made = transport().call("POST", "/tokens", NewToken, body=body)
    if as_json:
        print_json(made)
    else:
        print(made.token)


@token.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List your tokens or, for an admin, everyone's."""
    from tidelane.model.team_views import TokenView

    found = transport().call("GET", "/tokens", list[TokenView])
    if as_json:
        print_json(found)
        return
    rows = (
        (t.id, t.user, t.role, ",".join(t.groups), clock(t.created_at), expiry(t.expires_at))
        for t in found
    )
    print_table(("ID", "USER", "ROLE", "GROUPS", "CREATED", "EXPIRES"), rows, "You have no token.")


@token.command()
def revoke(
    name: Annotated[str, typer.Argument(help="A token's id, or a user or node for all of theirs.")],
    as_json: AsJson = False,
) -> None:
    """Make a token useless at once."""
    from tidelane.model.team_views import TokenView

    revoked = transport().call("DELETE", f"/tokens/{segment(name)}", list[TokenView])
    if as_json:
        print_json(revoked)
        return
    for each in revoked:
        print(plain(f"token {each.id} ({each.role} {each.user}) revoked"))


@commands.command(rich_help_panel=PANEL)
def whoami(as_json: AsJson = False) -> None:
    """Show who the server takes you for."""
    from tidelane.model.team_views import Caller

    caller = transport().call("GET", "/whoami", Caller)
    if as_json:
        print_json(caller)
        return
    print_facts(
        {
            "User": caller.user,
            "Role": caller.role,
            "Groups": ", ".join(caller.groups),
            "Queues": ", ".join(caller.queues),
            "Expires": expiry(caller.expires_at),
        }
    )


@commands.command(rich_help_panel=PANEL)
def audit(
    user: Annotated[str | None, typer.Option(help="Only what this user did.")] = None,
    target: Annotated[str | None, typer.Option(help="Only targets with this in them.")] = None,
    since: Annotated[str | None, typer.Option(help="How far to look back, such as 7d.")] = None,
    limit: Annotated[int, typer.Option(help="How many of the latest entries, at most.")] = 200,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, or tried to."""
    from tidelane.model.team_views import AuditEntry

    start = max(time.time() - seconds_of("--since", since), 0) if since else None
    query = {"user": user, "target": target, "since": start, "limit": limit}
    entries = transport().call("GET", "/audit", list[AuditEntry], query=query)
    if as_json:
        print_json(entries)
        return
    rows = ((clock(e.time), e.user, e.action, e.target, e.outcome, e.detail) for e in entries)
    print_table(("TIME", "USER", "ACTION", "TARGET", "OUTCOME", "DETAIL"), rows, "Nothing matches.")


def seconds_of(option: str, duration: str) -> float:
    try:
        return parse_duration(duration) / SECOND
    except ValueError as error:
        raise Refused(f"{option}: {error}") from None


def segment(name: str) -> str:
    """A name as one part of a path, where `owner/name` is spelled `owner:name`."""
    if not name.strip("./"):
        raise Refused(f'"{name}" is not a name.')
    return quote(name.replace("/", ":"), safe="", errors="replace")


def expiry(at_s: float | None) -> str:
    return "never" if at_s is None else clock(at_s) + (" (expired)" if at_s < time.time() else "")
