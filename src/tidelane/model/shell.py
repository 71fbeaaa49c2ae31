"""A command in a job or a connection to its port, as MessagePack over a WebSocket to its node."""

from msgspec import Struct

EXEC_PREFIX, NOTICE_PREFIX, PORT_PREFIX = "shell:", "notice:", "port:"
"""Before an allocation's id in a request to its node, these ask for more than its port."""
SHELL = ("/bin/sh", "-c", "command -v bash >/dev/null && exec bash || exec sh")


class Frame(Struct, frozen=True, omit_defaults=True, tag=True):
    pass


class Resize(Frame, frozen=True):
    rows: int
    columns: int


class Open(Frame, frozen=True):
    """The caller's first frame, for a command."""

    command: tuple[str, ...] = ()
    """Empty for a shell."""
    terminal: str | None = None
    """The value of TERM, if it is to have a terminal."""
    size: Resize = Resize(24, 80)


class Connected(Frame, frozen=True):
    """The job's first frame, for a port."""


class Input(Frame, frozen=True):
    data: bytes
    """Empty at the end."""


class Output(Frame, frozen=True):
    data: bytes
    stream: int = 1


class Exit(Frame, frozen=True):
    """The last frame."""

    code: int
    error: str = ""


FromCaller = Open | Input | Resize
ToCaller = Connected | Output | Exit
