"""Joining with a ticket, which is spent once for a token that the node keeps."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from tidelane.client.transport import Transport
from tidelane.host.home import Access, write_private
from tidelane.host.listening import trusting
from tidelane.model.errors import TidelaneError, Unauthenticated, Unavailable
from tidelane.model.identity import digest
from tidelane.model.tickets import Ticket

log = logging.getLogger(__name__)

RETRY_S = 2.0


class _Pass(msgspec.Struct):
    token: str
    ticket: str = ""
    """The digest of the ticket that was spent for it."""


async def redeem(ticket: Ticket, folder: Path) -> None:
    """Points this process at the ticket's server. Jobs inherit none of these variables.

    The ticket's URL wins, since TIDELANE_URL may name a cluster that must not get its token.
    """
    if (named := os.environ.get("TIDELANE_URL")) and ticket.url not in named:
        log.warning("joining %s as the ticket says, and not TIDELANE_URL", ticket.url)
    ca_file = os.environ.get("TIDELANE_CA_FILE") or None
    if ticket.certificates:
        write_private(folder / "server.pem", ticket.certificates.encode() + _also_trusted(ca_file))
        ca_file = os.environ["TIDELANE_CA_FILE"] = str(folder / "server.pem")
    path, kept = folder / "pass.json", None
    with suppress(FileNotFoundError, msgspec.DecodeError):
        kept = msgspec.json.decode(path.read_bytes(), type=_Pass)
    if kept is None or kept.ticket != digest(ticket.token):
        token = await _spend(Transport(Access(ticket.url, ticket.token, ca_file), timeout_s=30))
        write_private(path, msgspec.json.encode(kept := _Pass(token, digest(ticket.token))))
    os.environ.update(TIDELANE_URL=ticket.url, TIDELANE_TOKEN=kept.token)


def _also_trusted(ca_file: str | None) -> bytes:
    """A pilot may have inherited the variable from a machine with other files."""
    if not ca_file:
        return b""
    try:
        trusting(ca_file)
        return b"\n" + Path(ca_file).read_bytes()
    except (TidelaneError, OSError) as error:
        log.warning("TIDELANE_CA_FILE is passed over: %s", error)
        return b""


async def _spend(server: Transport) -> str:
    complained = False
    while True:
        try:
            return (await asyncio.to_thread(server.call, "POST", "/tokens/join", _Pass)).token
        except Unauthenticated:
            raise TidelaneError(
                'the ticket has been used or has expired. Make another with "tidelane invite".'
            ) from None
        except Unavailable as error:
            if not complained:
                log.warning("waiting for the server: %s", error)
            complained = True
        await asyncio.sleep(RETRY_S)


def address_toward(url: str) -> str:
    """This machine's address on the way to the server, which its peers can most likely reach."""
    try:
        found = socket.getaddrinfo(urlsplit(url).hostname, 9, type=socket.SOCK_DGRAM)
        family, *_, target = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # It only picks a route; nothing is sent.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise TidelaneError(f"there is no route to the server at {url}: {error}") from None
