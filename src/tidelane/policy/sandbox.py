"""Asking the CEL worker's process, and starting another when a rule has run away with it.

CEL bounds the steps of loops but not what one step does: thirty doublings of a list are few steps.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from multiprocessing.connection import Connection
from typing import Any, Literal

import msgspec

from tidelane.model.errors import Problem, Refused, Unavailable
from tidelane.policy.rules import Finding, Rule

CPU_LIMIT_S = 1.0
"""For all the rules on one workload. It is CPU time, so a busy machine refuses nothing."""
MEMORY_LIMIT_BYTES = 1 << 30

Task = Literal["vet", "defaults", "checks"]


class CelQuestion(msgspec.Struct):
    task: Task
    subjects: dict[str, dict[str, Any]]
    """The variables of each kind of rule."""
    rules: list[Rule] | None
    """None for those of the last question."""
    fields: list[str] = []


class CelAnswer(msgspec.Struct):
    findings: list[Finding] = []
    applying: list[int] = []
    """The rules whose defaults hold."""
    problems: list[Problem] = []


class CutOff(Refused):
    """A rule used up its time or memory."""


class _Process:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with tempfile.TemporaryFile() as file:  # Conda's Python has no `os.memfd_create`.
            self.progress = os.dup(file.fileno())
        """Holds the index of the rule that runs, to name it should the process die."""
        self.rules: list[Rule] | None = None
        with theirs:
            descriptors = (theirs.fileno(), self.progress)
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "tidelane.policy.cel_worker", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        self.child, self.connection = child, Connection(ours.detach())
        weakref.finalize(self, _end, child, self.connection, self.progress)


def _end(child: "subprocess.Popen[bytes]", connection: Connection, progress: int) -> None:
    child.kill()
    child.wait()
    connection.close()
    os.close(progress)


class Sandbox:
    """Its process starts on first use and ends with it. Calls block, and any thread may call."""

    def __init__(self) -> None:
        self._process: _Process | None = None
        self._lock = threading.Lock()

    def ask(
        self,
        task: Task,
        rules: list[Rule],
        subjects: dict[str, dict[str, Any]],
        fields: list[str] | None = None,
    ) -> CelAnswer:
        with self._lock:
            if self._process is None or self._process.child.poll() is not None:
                self._process = _Process()
            process = self._process
            news = None if process.rules is rules else rules
            question = msgspec.msgpack.encode(CelQuestion(task, subjects, news, fields or []))
            process.rules = rules
            os.ftruncate(process.progress, 0)
            try:
                process.connection.send_bytes(question)
                return msgspec.msgpack.decode(process.connection.recv_bytes(), type=CelAnswer)
            except (EOFError, OSError):
                self._process = None
            if not (index := os.pread(process.progress, 4, 0)):
                raise Unavailable("the process that runs rules ended early. Try again.")
            raise CutOff(
                f"policy {rules[int.from_bytes(index)].policy} was cut off at the limit of "
                f"{CPU_LIMIT_S:g}s of CPU time or {MEMORY_LIMIT_BYTES >> 30}GiB. Simplify it."
            )
