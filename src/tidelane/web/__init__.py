"""What people see in a browser: the dashboard's files, and the report of a simulation."""

from pathlib import Path

from tidelane.host.home import Access

STATIC = Path(__file__).parent / "static"


def signed_in_link(access: Access) -> str:
    """The token is in the fragment, which a browser sends to no server and no log."""
    return f"{access.url}/#token={access.token}"
