"""The shim's side of `tidelane exec`: one more process in the job, paused and ended with it."""

import fcntl
import json
import os
import select
import signal
import socket
import termios
from contextlib import suppress
from typing import Any, NoReturn

from tidelane.agent import confinement

NOT_FOUND = 127
_HANG_UP_GRACE_S = 2.0


def begin(job: dict[str, Any], descriptors: list[int]) -> None:
    """The descriptors are a channel, which brings the request and takes the exit code back, and
    the three standard streams."""
    with suppress(OSError):
        if os.fork() == 0:
            try:
                for stream, descriptor in zip((3, 0, 1, 2), _lifted(descriptors), strict=True):
                    os.dup2(descriptor, stream, inheritable=stream < 3)
                signal.set_wakeup_fd(-1)
                for name in os.listdir("/proc/self/fd"):
                    if int(name) > 3:
                        os.closerange(int(name), int(name) + 1)
                _attend(job, socket.socket(fileno=3))
            finally:
                os._exit(0)
    for descriptor in descriptors:
        os.close(descriptor)


def _lifted(descriptors: list[int]) -> list[int]:
    return [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 4) for descriptor in descriptors]


def _attend(job: dict[str, Any], channel: socket.socket) -> None:
    request = json.loads(channel.makefile("rb").readline())
    signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    if (child := os.fork()) == 0:
        _become(job, request["argv"], job["env"] | request["env"])
    for stream in range(3):
        os.close(stream)
    hung_up = False
    while not (reaped := os.waitpid(child, os.WNOHANG))[0]:
        sources: list[Any] = [signals] if hung_up else [signals, channel]
        ready = select.select(sources, [], [], _HANG_UP_GRACE_S if hung_up else None)[0]
        stopping = signals in ready and signal.SIGTERM in os.read(signals, 256)
        # A shell ignores SIGTERM, and would hold its job's GPUs for the whole of the grace.
        if stopping or channel in ready or not ready:
            with suppress(OSError):
                os.killpg(child, signal.SIGHUP if ready else signal.SIGKILL)
            hung_up = True
    code = os.waitstatus_to_exitcode(reaped[1])
    channel.sendall(b"%d" % (code if code >= 0 else 128 - code))


def _become(job: dict[str, Any], argv: list[str], env: dict[str, str]) -> NoReturn:
    try:
        if os.isatty(0) and "user" in job:
            os.fchown(0, job["user"]["uid"], -1)
        confinement.become(job, list(filter(os.path.isdir, job.get("cgroups", ()))))
        if os.isatty(0):
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        # Or a folder on the PATH that the user may not read would give "Permission denied".
        places = (os.path.join(folder, argv[0]) for folder in os.get_exec_path(env))
        if "/" not in argv[0] and not any(map(os.path.exists, places)):
            raise ValueError("command not found")
        os.execvpe(argv[0], argv, env)
    except (OSError, ValueError) as error:
        os.write(2, f"tidelane: {argv[0]}: {getattr(error, 'strerror', error)}\n".encode())
    finally:
        os._exit(NOT_FOUND)
