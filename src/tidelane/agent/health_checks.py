"""The site's health checks on this node: before a job, after one, and at intervals."""

import asyncio
import logging
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress

from tidelane.host.daemon import race, woken
from tidelane.model.protocol import HealthCheck
from tidelane.model.units import SECOND, roughly

log = logging.getLogger(__name__)

RETRY_S = 30.0
"""The longest time between two runs while the node is failing."""
TAIL_BYTES = 4096
MAX_REASON = 200
_INHERITED = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH")
"""The rest of the agent's environment may hold its token."""


class HealthChecks:
    """One round runs at a time, and all who ask meanwhile share the next."""

    def __init__(self, env: Callable[[], dict[str, str]]) -> None:
        self._env = env
        self._checks: tuple[HealthCheck, ...] | None = None
        self.failure: str | None = None
        """Why the last round failed; empty if it passed, and None before the first."""
        self._asked, self._replaced = asyncio.Event(), asyncio.Event()
        self._waiting: list[asyncio.Future[str]] = []

    def configure(self, checks: tuple[HealthCheck, ...]) -> None:
        if checks != self._checks:
            self._checks = checks
            self._replaced.set()
            self._asked.set()

    @property
    def exist(self) -> bool:
        return bool(self._checks)

    def run_soon(self) -> None:
        if self._checks:
            self._asked.set()

    async def verdict(self) -> str:
        """Of a round that begins after this call: why it failed, or nothing."""
        future: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._waiting.append(future)
        self._asked.set()
        return await future

    async def run(self) -> None:
        while True:
            await woken(self._asked, self._pause_s())
            self._replaced.clear()
            await race(self._run_round(), woken(self._replaced))

    async def _run_round(self) -> None:
        asked, failure = len(self._waiting), ""
        for check in self._checks or ():
            if reason := await _failure_of(check, self._env()):
                failure = f"health check {check.name}: {reason}"
                break
        if failure != (self.failure or ""):
            log.warning("%s", failure or "the health checks pass again")
        self.failure, answered, self._waiting = (
            failure,
            self._waiting[:asked],
            self._waiting[asked:],
        )
        for future in answered:
            if not future.cancelled():
                future.set_result(failure)

    def _pause_s(self) -> float | None:
        if not self._checks:
            return None
        every_s = min(check.every_ns for check in self._checks) / SECOND
        return min(every_s, RETRY_S) if self.failure else every_s


class _Script(asyncio.SubprocessProtocol):
    """Its end is that of its first process, whatever that has left holding its output open."""

    def __init__(self) -> None:
        self.tail = b""
        self.exited, self.closed = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.tail = (self.tail + data)[-TAIL_BYTES:]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.closed.set()

    def process_exited(self) -> None:
        self.exited.set()

    @property
    def last_line(self) -> str:
        lines = self.tail.decode(errors="replace").strip().splitlines() or [""]
        return "".join(c if c.isprintable() else " " for c in lines[-1]).strip()[:MAX_REASON]


async def _failure_of(check: HealthCheck, env: dict[str, str]) -> str:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    try:
        process, script = await asyncio.get_running_loop().subprocess_exec(
            _Script,
            *check.command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            env=inherited | env,
            cwd="/",
            start_new_session=True,
        )
    except OSError as error:
        return f"it cannot be started: {error.strerror}"
    try:
        await woken(script.exited, check.timeout_ns / SECOND)
        code = process.get_returncode()
        _kill_group(process.get_pid())
        if code:
            await woken(script.closed, 1.0)
    except asyncio.CancelledError:
        _kill_group(process.get_pid())
        raise
    finally:
        process.close()
    if code is None:
        return f"it took longer than {roughly(check.timeout_ns)}"
    return (script.last_line or f"it exited with code {code}") if code else ""


def _kill_group(leader: int) -> None:
    """Nothing waits for its end, since a process that hangs in a driver may never die."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
