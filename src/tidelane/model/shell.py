"""A command run inside a job, as MessagePack over a WebSocket from the caller to the job's node."""

from msgspec import Struct

EXEC_PREFIX, NOTICE_PREFIX = "shell:", "notice:"
"""Before an allocation's id in a request to its node, these ask for more than its port."""


class Frame(Struct, frozen=True, omit_defaults=True, tag=True):
    pass


class Resize(Frame, frozen=True):
    rows: int
    columns: int


class Open(Frame, frozen=True):
    """The caller's first frame."""

    command: tuple[str, ...] = ()
    """Empty for a shell."""
    terminal: str | None = None
    """The value of TERM, if it is to have a terminal."""
    size: Resize = Resize(24, 80)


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
ToCaller = Output | Exit
