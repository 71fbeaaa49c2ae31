"""The small process that stays with a job, so that the job can outlive its agent.

A shim starts the command, adopts its orphans, copies its output to its log, stops it with grace and
writes down how it ended. When its agent's connection drops it continues the job, so nothing stays
paused by a dead reflex. The agent runs this module once, as the `Forker` of all its shims.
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

from tidelane.agent import (
    checkpoints,
    confinement,
    exec,
    faults,
    lease,
    orphans,
    scratch,
    termination,
)
from tidelane.agent.forker import Forker, Job
from tidelane.agent.log_pipe import LogPipe
from tidelane.agent.process_tree import signal_descendants

# A job outlives an upgrade of its agent, so the names in its folder never change.
COMMAND_FILE, SHIM_FILE, EXIT_FILE, LOG_FILE = "command.json", "keeper.json", "exit.json", "log"
STOP, ENTER, NOTICE = b"s", b"e", b"n"
CANNOT_LAUNCH = 127

_PR_SET_CHILD_SUBREAPER = 36
_LEFTOVERS_GRACE_S = 2.0
_KILL_AGAIN_S = 0.05
_LAST_CALL_S = 0.5
"""So long before SIGKILL, the processes that were spared for a save get their SIGTERM."""
_NOTICE_SHARE = 2 / 3
"""Of the grace of a job that has notice, the part before SIGTERM."""
_ENGINE_GRACE_S = 3.0
_NOTE_BYTES = 4096
_FULL_DISK_PATIENCE_S = 10.0
"""How long a job that ended by itself keeps its GPUs while its last output waits for disk space."""
_prctl = ctypes.CDLL(None).prctl


class Shim:
    def __init__(self, job: Job, stream: int) -> None:
        """`stream` is the end of the pipe to which the job writes."""
        self._folder, self._listener = job.folder, socket.socket(fileno=job.listener)
        path = os.path.join(self._folder, COMMAND_FILE)
        with open(path, "rb") as file:
            self._command: dict[str, Any] = json.load(file)
        os.unlink(path)  # It may hold secrets.
        self._stream, tail_bytes = stream, self._command.get("log_tail_bytes", 0)
        self._log = LogPipe(job.output, os.path.join(self._folder, LOG_FILE), tail_bytes)
        self._agents: list[socket.socket] = []
        self._kill_at: float | None = None
        self._notice_ends_at: float | None = None
        self._termination: termination.Termination | None = None
        self._grace_s: float = self._command["grace_s"]
        self._child = self._kills = 0
        self._ending: dict[str, Any] = {"exit_code": None, "stopped": False}

    def run(self) -> None:
        spent = scratch.spent_part_of(self._folder)
        ending = self._keep()
        self._log.drain(0 if ending["stopped"] else _FULL_DISK_PATIENCE_S)
        if confinement.clear_up(self._folder) and ending["exit_code"] and not ending["stopped"]:
            ending["fault"] = "used more memory than it asked for, and was killed"
        self._tidy_checkpoints(ending)
        self._note_exit(ending)
        for connection in (*self._agents, self._listener):
            connection.close()
        if spent:
            scratch.remove(spent)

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
        # A container is found by its name, and its engine's helpers are not the job's.
        noted = {
            "pid": os.getpid(),
            "mark": 0 if "removal" in self._command else orphans.new_mark(),
        }
        self._note(SHIM_FILE, noted)
        if self._lease_lapsed():
            return self._ending
        try:
            self._spawn(noted["mark"])
        except (OSError, ValueError) as error:
            is_os = isinstance(error, OSError)
            fault = faults.describe(error, self._folder) if is_os else str(error)
            return self._ending | {"exit_code": CANNOT_LAUNCH, "launched": False, "fault": fault}
        with suppress(OSError):  # The job runs now, so nothing may be taken for a failed launch.
            child = {"child": self._child, "child_born": orphans.birth_of(self._child)}
            self._note(SHIM_FILE, noted | child)
        while self._has_children():
            self._attend(signals)
        return self._ending

    def _spawn(self, mark: int) -> None:
        if mark:
            orphans.set_mark(mark)
        if user := self._command.get("user"):
            os.fchown(self._stream, user["uid"], user["gid"])
        try:
            _write_output_to(self._stream)
            self._child = confinement.spawn(self._folder, self._command)
        finally:
            _write_output_to(self._log.file)  # A shim must never wait for its own pipe.

    def _attend(self, signals: int) -> None:
        wait_s = lease.LOOK_EVERY_S
        if (due_at := self._notice_ends_at or self._kill_at) is not None:
            wait_s = min(max(due_at - time.monotonic(), 0), wait_s)
        if self._termination and not self._termination.done:
            wait_s = min(wait_s, termination.POLL_S)
        sources: list[Any] = [*self._agents, self._listener, signals]
        output = [] if self._log.is_full else [self._log]
        ready = select.select(sources + output, [], [], wait_s)[0]
        for source in ready:
            if source is self._listener:
                self._agents.append(self._listener.accept()[0])
                with suppress(OSError):
                    self._agents[-1].sendall(b"%d\n" % os.getpid())
            elif source == signals:
                if signal.SIGTERM in os.read(signals, 256):
                    self._stop()
            elif source is not self._log:
                self._hear(source)
        self._log.copy()
        if self._lease_lapsed():
            self._kill_at = 0.0
        if self._notice_ends_at and time.monotonic() >= self._notice_ends_at:
            self._end_notice()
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
            elif order == NOTICE:
                self._stop(with_notice=True)
            elif order == STOP:
                self._stop()
            if order:
                return
        self._agents.remove(agent)
        agent.close()
        for root in {self._root(), os.getpid()}:
            signal_descendants(root, signal.SIGCONT)

    def _stop(self, with_notice: bool = False) -> None:
        if not self._has_children() or self._kill_at is not None:
            return
        self._ending["stopped"] = True
        if with_notice:
            self._kill_at = time.monotonic() + self._grace_s
            self._notice_ends_at = time.monotonic() + self._grace_s * _NOTICE_SHARE
            for number in (signal.SIGCONT, signal.SIGURG):
                signal_descendants(self._root(), number)
        else:
            self._terminate(self._grace_s)

    def _end_notice(self) -> None:
        self._notice_ends_at, self._termination = None, termination.Termination(self._root())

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
        elif self._ending["exit_code"] is not None and self._notice_ends_at:
            self._end_notice()
        return True

    def _note_exit(self, ending: dict[str, Any]) -> None:
        """Until this is written, the job counts as running, and so cannot run again."""
        while os.path.isdir(self._folder):
            with suppress(OSError):  # Btrfs and ZFS need space even to write over a file.
                return self._note(EXIT_FILE, ending)
            time.sleep(lease.LOOK_EVERY_S)
        return None

    def _note(self, name: str, facts: dict[str, Any]) -> None:
        path = os.path.join(self._folder, name)
        _write_over(f"{path}.new", json.dumps(facts).encode())
        os.replace(f"{path}.new", path)


def reserve_space(folder: str) -> None:
    """Make all that a shim must write, so that on a full disk its job fails before it starts."""
    for name in (SHIM_FILE, EXIT_FILE):
        _write_over(os.path.join(folder, f"{name}.new"), b"")
    os.close(os.open(os.path.join(folder, LOG_FILE), os.O_WRONLY | os.O_CREAT, 0o600))


def kill_orphans(folder: str) -> None:
    """End the job of a shim that has died. Returns when none of its processes is left."""
    noted = {}
    with suppress(FileNotFoundError, ValueError), open(os.path.join(folder, SHIM_FILE)) as file:
        noted = json.load(file)
    orphans.kill(noted, confinement.leftovers_of(folder)["cgroups"])
    confinement.clear_up(folder)


def _recover(job: Job) -> None:
    kill_orphans(job.folder)
    LogPipe(job.output, os.path.join(job.folder, LOG_FILE)).drain(0)


def _write_over(path: str, data: bytes) -> None:
    """Without truncating, which would give up the file's disk space."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data.ljust(_NOTE_BYTES))


def _write_output_to(descriptor: int) -> None:
    for stream in (1, 2):
        os.dup2(descriptor, stream)


if __name__ == "__main__":
    forker = Forker(lambda job, stream: Shim(job, stream).run(), _recover)
    forker.serve(socket.socket(fileno=int(sys.argv[1])))
