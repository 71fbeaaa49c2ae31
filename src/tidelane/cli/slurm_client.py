"""Where the programs of `tidelane slurm-commands` begin. It imports as little as it can."""

import _json
import os
import sys

from tidelane.batch import remote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main(command: str, words: list[str]) -> int:
    try:
        server = remote.Server(*(usual_access() or found_access()))
        if command in ("srun", "salloc"):
            from tidelane.cli import slurm_allocations

            return slurm_allocations.main(server, command, words)
        return remote.main(server, command, words)
    except remote.Failure as failure:
        print(f"{command}: error: {failure}", file=sys.stderr)
        return 1


def found_access() -> tuple[list[str], str, str]:
    """The servers, the token and the file of certificates."""
    from tidelane.host.home import find_access
    from tidelane.model.errors import TidelaneError

    try:
        access = find_access()
    except TidelaneError as error:
        raise remote.Failure(error) from None
    return [access.url, *access.others], access.token, access.ca_file or ""


def usual_access() -> tuple[list[str], str, str] | None:
    """The same in the plain cases. Importing `host.home` takes twice as long as a whole command."""
    url, token, ca_file = (os.environ.get(f"TIDELANE_{n}", "") for n in ("URL", "TOKEN", "CA_FILE"))
    if not url:
        try:
            saved = _saved()
            url, token = saved["url"], token or saved["token"]
            ca_file = ca_file or saved.get("ca_file") or ""
        except (OSError, ValueError, LookupError, TypeError, StopIteration, SystemError):
            return None
    elif not (ca_file or url.startswith("http://")):
        return None
    usable = token and token.isascii() and token.isprintable() and token == token.strip()
    return (
        ([each.strip().rstrip("/") for each in url.split(",")], token, ca_file) if usable else None
    )


def _saved() -> "Any":
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    home = os.path.expanduser(os.environ.get("TIDELANE_HOME") or f"{state}/tidelane")
    path = f"{home}/clusters.json"
    logins: Any = _read(path) if os.path.exists(path) else {"current": "local", "clusters": {}}
    name = os.environ.get("TIDELANE_CLUSTER") or logins["current"]
    return _read(f"{home}/client.json") if name == "local" else logins["clusters"][name]


class _PlainJson:
    """Settings for the decoder inside `json`, which would itself import `re`."""

    strict, object_hook, object_pairs_hook = True, None, None
    parse_int, parse_float, parse_constant = int, float, float


def _read(path: str) -> "Any":
    with open(path, "rb") as file:
        return _json.make_scanner(_PlainJson)(file.read().decode(), 0)[0]  # type: ignore[arg-type]
