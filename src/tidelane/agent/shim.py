"""The small process that stays with a job, so that the job can outlive its agent.

A shim starts the command, adopts its orphans, stops it with grace and writes down how it ended.
When its agent's connection drops it continues the job, so nothing stays paused by a dead reflex.

Starting Python for each job would take longer than the rest of a hand-over. So the agent starts
this module once, and it forks a shim for each folder and listening socket that it is sent.
"""

import ctypes
import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from tidelane.agent import checkpoints, confinement, exec, lease, scratch, termination
from tidelane.agent.process_tree import signal_descendants, stat_fields

# A job outlives an upgrade of its agent, so the names in its folder never change.
COMMAND_FILE, SHIM_FILE, EXIT_FILE, LOG_FILE = "command.json", "keeper.json", "exit.json", "log"
STOP, ENTER = b"s", b"e"
CANNOT_LAUNCH = 127

_PR_SET_CHILD_SUBREAPER = 36
_LEFTOVERS_GRACE_S = 2.0
_KILL_AGAIN_S = 0.05
_LAST_CALL_S = 0.5
"""So long before SIGKILL, the processes that were spared for a save get their SIGTERM."""
_ENGINE_GRACE_S = 3.0
_prctl = ctypes.CDLL(None).prctl


class Shim:
    def __init__(self, folder: str, listener: socket.socket) -> None:
        self._folder, self._listener = folder, listener
        self._agents: list[socket.socket] = []
        self._kill_at: float | None = None
        self._termination: termination.Termination | None = None
        self._grace_s = 0.0
        self._command: dict[str, Any] = {}
        self._child = self._kills = 0
        self._ending: dict[str, Any] = {"exit_code": None, "stopped": False}

    def run(self) -> None:
        own = scratch.path_of(self._folder)
        ending = self._keep()
        if confinement.clear_up(self._folder) and ending["exit_code"] and not ending["stopped"]:
            ending["fault"] = "used more memory than it asked for, and was killed"
        self._tidy_checkpoints(ending)
        self._note(EXIT_FILE, ending)
        for connection in (*self._agents, self._listener):
            connection.close()
        scratch.remove(own)

    def _tidy_checkpoints(self, ending: dict[str, Any]) -> None:
        folder = self._command.get("checkpoints")
        # The other members of a gang that is being stopped may be about to save there.
        if folder and not (ending["stopped"] and folder["shared"]):
            succeeded = ending["exit_code"] == 0 and not ending["stopped"]
            with suppress(OSError):
                checkpoints.tidy(folder["path"], folder["user"], succeeded)

    def _keep(self) -> dict[str, Any]:
        os.setsid()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        self._note(SHIM_FILE, {"pid": os.getpid()})
        if self._lease_lapsed():
            return self._ending
        try:
            self._spawn()
        except (OSError, ValueError) as error:
            fault = (
                f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
            )
            return self._ending | {"exit_code": CANNOT_LAUNCH, "launched": False, "fault": fault}
        while self._has_children():
            self._attend(signals)
        return self._ending

    def _spawn(self) -> None:
        path = os.path.join(self._folder, COMMAND_FILE)
        with open(path, "rb") as file:
            self._command = command = json.load(file)
        os.unlink(path)  # It may hold secrets.
        self._grace_s = command["grace_s"]
        log = os.open(os.path.join(self._folder, LOG_FILE), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(log, stream)
        self._child = confinement.spawn(self._folder, command)
        born = int(stat_fields(self._child)[19])
        self._note(SHIM_FILE, {"pid": os.getpid(), "child": self._child, "child_born": born})

    def _attend(self, signals: int) -> None:
        wait_s = lease.LOOK_EVERY_S
        if self._kill_at is not None:
            wait_s = min(max(self._kill_at - time.monotonic(), 0), wait_s)
        if self._termination and not self._termination.done:
            wait_s = min(wait_s, termination.POLL_S)
        sources: list[Any] = [*self._agents, self._listener, signals]
        for source in select.select(sources, [], [], wait_s)[0]:
            if source is self._listener:
                self._agents.append(self._listener.accept()[0])
                with suppress(OSError):
                    self._agents[-1].sendall(b"%d\n" % os.getpid())
            elif source == signals:
                if signal.SIGTERM in os.read(signals, 256):
                    self._stop()
            else:
                self._hear(source)
        if self._lease_lapsed():
            self._kill_at = 0.0
        if self._termination and self._kill_at is not None:
            self._termination.advance()
            if self._kill_at - time.monotonic() < min(_LAST_CALL_S, self._grace_s / 10):
                self._termination.finish()
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self._kills += 1
            # A container's engine gets a moment to pass the exit code on.
            root = self._root() if self._kills * _KILL_AGAIN_S < _ENGINE_GRACE_S else os.getpid()
            signal_descendants(root, signal.SIGKILL)
            self._kill_at = time.monotonic() + _KILL_AGAIN_S

    def _root(self) -> int:
        """The job's processes are those below this one."""
        return confinement.guest_of(self._folder) or os.getpid()

    def _lease_lapsed(self) -> bool:
        lapsed = lease.has_lapsed(os.path.dirname(os.path.dirname(self._folder)))
        self._ending["stopped"] |= lapsed and self._ending["exit_code"] is None
        return lapsed

    def _hear(self, agent: socket.socket) -> None:
        with suppress(OSError):
            order, descriptors, _, _ = socket.recv_fds(agent, 1, 4)
            if order == ENTER:
                exec.begin(self._command, descriptors)
            elif order == STOP:
                self._stop()
            if order:
                return
        self._agents.remove(agent)
        agent.close()
        for root in {self._root(), os.getpid()}:
            signal_descendants(root, signal.SIGCONT)

    def _stop(self) -> None:
        if self._has_children() and self._kill_at is None:
            self._ending["stopped"] = True
            self._terminate(self._grace_s)

    def _terminate(self, grace_s: float) -> None:
        self._kill_at = time.monotonic() + grace_s
        self._termination = termination.Termination(self._root())

    def _has_children(self) -> bool:
        try:
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == self._child:
                    code = os.waitstatus_to_exitcode(reaped[1])
                    self._ending["exit_code"] = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        if self._ending["exit_code"] is not None and self._kill_at is None:
            self._terminate(min(self._grace_s, _LEFTOVERS_GRACE_S))
        return True

    def _note(self, name: str, facts: dict[str, Any]) -> None:
        path = os.path.join(self._folder, name)
        with open(f"{path}.new", "wb", buffering=0) as file:
            file.write(json.dumps(facts).encode())
        os.replace(f"{path}.new", path)


def fork_shims(agent: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        folder, listeners, _, _ = socket.recv_fds(agent, 4096, 1)
        if not folder:
            return
        os.set_inheritable(listeners[0], False)
        with socket.socket(fileno=listeners[0]) as listener:
            if os.fork() == 0:
                try:
                    agent.close()
                    Shim(os.fsdecode(folder), listener).run()
                except Exception:
                    sys.excepthook(*sys.exc_info())
                finally:
                    os._exit(0)


if __name__ == "__main__":
    fork_shims(socket.socket(fileno=int(sys.argv[1])))
