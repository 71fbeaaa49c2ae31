"""Joining this process's standard streams to a command inside a job."""

import os
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection

from tidelane.cli.running_job import LOST, RunningJob, frame_in
from tidelane.model.errors import TidelaneError, Unavailable
from tidelane.model.shell import Exit, Frame, Input, Open, Output, Resize


def run_inside(job: RunningJob, command: Sequence[str], terminal: bool) -> int:
    """Returns the command's exit code."""
    with job.connect("exec") as socket, _raw(terminal), suppress(ConnectionClosed):
        kind = os.environ.get("TERM") or "xterm"
        _send(socket, Open(tuple(command), kind, _size()) if terminal else Open(tuple(command)))
        resized, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.signal(signal.SIGWINCH, lambda *_: os.write(wake, b"w"))
        threading.Thread(target=_pass_input, args=(socket, resized), daemon=True).start()
        for data in socket:
            if isinstance(frame := frame_in(data), Exit):
                if frame.error:
                    raise TidelaneError(frame.error)
                return frame.code
            if isinstance(frame, Output):
                stream = sys.stderr.buffer if frame.stream == 2 else sys.stdout.buffer
                stream.write(frame.data)
                stream.flush()
    raise Unavailable(LOST)


@contextmanager
def _raw(terminal: bool) -> Iterator[None]:
    """Keys such as Ctrl-C go to the job as they are."""
    before = termios.tcgetattr(0) if terminal and os.isatty(0) else None
    if before:
        tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        if before:
            termios.tcsetattr(0, termios.TCSADRAIN, before)


def _pass_input(socket: ClientConnection, resized: int) -> None:
    with suppress(OSError):
        while True:
            if resized in select.select([0, resized], [], [])[0]:
                os.read(resized, 64)
                _send(socket, _size())
            elif not ((data := os.read(0, 1 << 16)) and _send(socket, Input(data))):
                break
    _send(socket, Input(b""))


def _size() -> Resize:
    with suppress(OSError):
        columns, rows = os.get_terminal_size(1)
        return Resize(rows, columns)
    return Open().size


def _send(socket: ClientConnection, frame: Frame) -> bool:
    with suppress(ConnectionClosed):
        socket.send(msgspec.msgpack.encode(frame))
        return True
    return False
