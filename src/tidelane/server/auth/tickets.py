"""Tickets with which nodes join."""

import re
from pathlib import Path

from tidelane.host.home import saved_access
from tidelane.model.tickets import Ticket
from tidelane.store.tokens import Tokens

_CERTIFICATE = r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----\s*"


def issue_ticket(tokens: Tokens, url: str, node: str, pool: str, lifetime_ns: int) -> str:
    token = tokens.create_join(node, lifetime_ns)
    return Ticket(url, node, token, pool, server_certificates()).written()


def server_certificates() -> str:
    """The file may hold the private key as well, so only certificates are picked from it."""
    access = saved_access()
    pem = Path(access.ca_file).read_text() if access and access.ca_file else ""
    return "".join(re.findall(_CERTIFICATE, pem, re.DOTALL))
