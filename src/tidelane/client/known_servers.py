"""The servers that a leader has told of, kept for a restart while the named one is down."""

from contextlib import suppress
from pathlib import Path

from tidelane.host.home import Access, home, write_private
from tidelane.model.identity import digest


def recall(access: Access) -> tuple[str, ...]:
    try:
        return tuple(_file(access).read_text(errors="replace").split())
    except OSError:
        return ()


def remember(access: Access, servers: tuple[str, ...]) -> None:
    file = _file(access)
    with suppress(OSError):  # A read-only or full disk must not end the link.
        if set(servers) <= {access.url, *access.others}:
            file.unlink(missing_ok=True)
        else:
            file.parent.mkdir(mode=0o700, exist_ok=True)
            write_private(file, "\n".join(servers).encode())


def _file(access: Access) -> Path:
    """One for each token, so that none is sent to the servers of another cluster."""
    return home() / "servers" / digest(f"{access.url} {access.token}")[:16]
