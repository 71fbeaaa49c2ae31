"""Logging in to clusters, and choosing among them."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import typer

from tidelane.cli.output import AsJson, plain, print_json, print_table
from tidelane.client.transport import Transport
from tidelane.host.home import LOCAL, Access, Clusters, saved_access
from tidelane.model.errors import Refused, TidelaneError, Unauthenticated
from tidelane.model.identity import LOGIN_PREFIX, digest

commands = typer.Typer()
PANEL = "Teams"
_OVERRIDES = ("TIDELANE_URL", "TIDELANE_TOKEN", "TIDELANE_CLUSTER")


@commands.command(rich_help_panel=PANEL)
def login(
    url: Annotated[
        str | None, typer.Argument(help="The server. The default is the current cluster's.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What to call it. The default is its host.")
    ] = None,
    provider: Annotated[str | None, typer.Option(help="Which, if it has several.")] = None,
    browser: Annotated[bool, typer.Option(help="Whether this machine has your browser.")] = True,
    with_token: Annotated[
        bool, typer.Option("--with-token", help="Read a token from standard input instead.")
    ] = False,
    ca_file: Annotated[
        str | None, typer.Option(help="The certificate that signed its own.")
    ] = None,
) -> None:
    """Log in to a cluster through its identity provider, and make it the current one."""
    from tidelane.cli.browser_login import log_in
    from tidelane.model.team_views import Caller

    name, access = _target(Clusters.load(), url, name)
    if ca_file := ca_file or os.environ.get("TIDELANE_CA_FILE"):
        access = replace(access, ca_file=os.path.abspath(ca_file))
    if not with_token:
        token = log_in(Transport(access, 60), provider, browser).token
    elif not re.fullmatch(r"[!-~]+", token := sys.stdin.readline().strip()):
        raise Refused("--with-token: the first line of standard input is not a token.")
    access = replace(access, token=token)
    me = Transport(access, 60).call("GET", "/whoami", Caller)
    Clusters(name, Clusters.load().by_name | {name: access}).save()
    print(plain(f"Logged in to {name} as {me.user}, with the role {me.role}."))
    _warn_of_overrides()


def _target(known: Clusters, url: str | None, name: str | None) -> tuple[str, Access]:
    if url is None:
        name = name or known.chosen
        if name not in known.by_name:
            raise Refused('name the server, as in "tidelane login https://example.com:7420".')
        return name, replace(known.by_name[name], token="")
    access = Access.to(url)
    same = (each for each, saved in known.by_name.items() if saved.url == access.url)
    name = name or next(same, access.url.split("://")[-1].partition("/")[0])
    if name == LOCAL:
        raise Refused(f'--name: "{LOCAL}" stands for a server on this machine. Choose another.')
    before = known.by_name.get(name)
    return name, replace(access, ca_file=before.ca_file) if before else access


@commands.command(rich_help_panel=PANEL)
def logout(
    name: Annotated[str | None, typer.Argument(help="The default is the current cluster.")] = None,
) -> None:
    """End the login to a cluster, and forget the cluster."""
    known = Clusters.load()
    access = known.named(name := name or known.chosen)
    del known.by_name[name]
    replace(known, current=LOCAL if known.current == name else known.current).save()
    try:
        with suppress(Unauthenticated):
            if access.token.startswith(LOGIN_PREFIX):
                Transport(access, 10).call("DELETE", f"/tokens/{digest(access.token)[:12]}", bytes)
    except TidelaneError as error:
        raise TidelaneError(
            f"{name} is forgotten here, but its login was not ended: {error}"
        ) from None
    print(plain(f"Logged out of {name}."))


@commands.command(rich_help_panel=PANEL)
def clusters(as_json: AsJson = False) -> None:
    """List the clusters that you have logged in to."""
    known, local = Clusters.load(), saved_access()
    every = ({LOCAL: local} if local else {}) | known.by_name
    rows = [(name, access.url, name == known.chosen) for name, access in every.items()]
    if as_json:
        print_json([dict(zip(("name", "url", "current"), row, strict=True)) for row in rows])
        return
    marked = ((name, url, "yes" * current) for name, url, current in rows)
    print_table(("NAME", "URL", "CURRENT"), marked, 'There are none. See "tidelane login".')


@commands.command(rich_help_panel=PANEL)
def use(
    name: Annotated[str, typer.Argument(help=f'A cluster, or "{LOCAL}" for one on this machine.')],
) -> None:
    """Choose the cluster that commands go to."""
    known = Clusters.load()
    if name != LOCAL:
        known.named(name)
    replace(known, current=name).save()
    _warn_of_overrides()


def _warn_of_overrides() -> None:
    for variable in filter(os.environ.get, _OVERRIDES):
        typer.echo(f"warning: {variable} is set in this shell, and comes first.", err=True)
