"""Running checks, each in its own process with a time-out, and recording how they end."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from tidelane.doctor.check import (
    REHEARSED,
    Card,
    Check,
    Context,
    Measurement,
    Result,
    Skipped,
    Status,
)
from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.units import GIB

RESULTS_FILE, LOG_FILE = "results.jsonl", "doctor.log"
MIB_PER_PARALLEL_CHECK = 8 * GIB
KILL_WITHIN_S = 5
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class _Verdict(NamedTuple):
    status: Status
    reason: str = ""


class Runner:
    """Results and logs are added to two files in `record`, as each check ends."""

    def __init__(self, record: Path, limit_s: float) -> None:
        try:
            record.mkdir(parents=True, exist_ok=True)
            for name in (RESULTS_FILE, LOG_FILE):
                (record / name).touch()
        except OSError as error:
            raise Refused(
                f"--record: cannot write in {record}: {error.strerror}. Give another folder."
            ) from None
        self._record, self._deadline_s = record, time.monotonic() + limit_s
        self.card: Card | None = None
        self._measurements: dict[str, float] = {}

    def run(self, checks: Iterable[Check]) -> Iterator[Result]:
        waiting = deque(checks)
        running: list[_Attempt] = []
        try:
            while waiting or running:
                if waiting and self._has_room_for(waiting[0], running):
                    check = waiting.popleft()
                    if reason := self._why_not(check):
                        yield self._write(Result(check.name, Status.SKIPPED, reason))
                    else:
                        timeout_s = min(check.timeout_s, self._deadline_s - time.monotonic())
                        running.append(_Attempt(check, self.card, self._measurements, timeout_s))
                    continue
                wait([attempt.pipe for attempt in running], timeout=0.2)
                for attempt in [attempt for attempt in running if attempt.poll()]:
                    running.remove(attempt)
                    yield self._finish(attempt)
        finally:
            for attempt in running:
                attempt.close()

    def _has_room_for(self, check: Check, running: list["_Attempt"]) -> bool:
        if not running:
            return True
        width = len(os.sched_getaffinity(0)) // 2
        if self.card:
            width = min(width, self.card.memory_mib // MIB_PER_PARALLEL_CHECK)
        return check.parallel and running[0].check.parallel and len(running) < width

    def _why_not(self, check: Check) -> str:
        reasons = [f"{name} is not installed." for name in check.needs if not find_spec(name)]
        if not (self.card or check.can_rehearse):
            reasons.insert(0, "It needs a GPU.")
        if not reasons and self._deadline_s - time.monotonic() < check.usual_s:
            return f"Too little time was left. Run it with --only {check.name}."
        return " ".join(reasons)

    def _finish(self, attempt: "_Attempt") -> Result:
        result, log = attempt.result(), attempt.close()
        with (self._record / LOG_FILE).open("ab") as file:
            file.write(f"==== {result.name}: {result.status}\n".encode() + log)
        if result.status is Status.PASSED:
            self._measurements |= result.measurements
            self.card = attempt.card
        return self._write(result)

    def _write(self, result: Result) -> Result:
        with (self._record / RESULTS_FILE).open("ab") as file:
            file.write(msgspec.json.encode(result) + b"\n")
        return result


class _Attempt:
    """One check in its process."""

    def __init__(
        self, check: Check, card: Card | None, earlier: Mapping[str, float], timeout_s: float
    ) -> None:
        self.check, self.card = check, card
        self._began_s, self._timeout_s = time.monotonic(), timeout_s
        self._folder = Path(tempfile.mkdtemp(prefix="tidelane-check-"))
        self._log = self._folder / "check.log"
        self._log.touch()
        self._lines: list[str] = []
        self._measurements: dict[str, float] = {}
        self._verdict: _Verdict | None = None
        forking = multiprocessing.get_context("fork")
        self.pipe, theirs = forking.Pipe(duplex=False)
        context = Context(card, self._folder, earlier, theirs)
        self._process = forking.Process(target=_work, args=(check, context, self._log), daemon=True)
        self._process.start()
        theirs.close()

    def poll(self) -> bool:
        """Take in what it has sent. Returns whether it is over."""
        try:
            while not self._verdict and self.pipe.poll():
                match message := self.pipe.recv():
                    case _Verdict():
                        self._verdict = message
                    case Card():
                        self.card = message
                    case Measurement(name, value):
                        self._measurements[name] = value
                    case _:
                        self._lines.append(message)
        except EOFError:
            self._process.join(KILL_WITHIN_S)
            reason = f"Its process ended with code {self._process.exitcode}."
            self._verdict = _Verdict(Status.FAILED, reason)
        if not self._verdict and time.monotonic() > self._began_s + self._timeout_s:
            reason = f"It timed out after {self._timeout_s:.0f} s."
            if self._timeout_s < self.check.timeout_s:
                reason += f" That was all the time left. Run it with --only {self.check.name}."
            self._verdict = _Verdict(Status.FAILED, reason)
        return self._verdict is not None

    def result(self) -> Result:
        assert self._verdict
        status, reason = self._verdict
        ran = self.check.uses_gpu and status is not Status.SKIPPED
        label = REHEARSED if ran and not self.card else ""
        return Result(
            self.check.name,
            status,
            "\n".join(filter(None, (label, reason, *self._lines))),
            self.card.model if ran and self.card else None,
            round(time.monotonic() - self._began_s, 1),
            self._measurements,
        )

    def close(self) -> bytes:
        """End all that it started. Returns its log, and that of each program it left running."""
        if self._process.is_alive():
            _kill_descendants(psutil.Process(self._process.pid))
            self._process.kill()
            self._process.join(KILL_WITHIN_S)
        self.pipe.close()
        logs = [self._log, *self._folder.glob("state/agents/*/tasks/*/log")]
        text = b"".join(log.read_bytes() for log in logs)
        shutil.rmtree(self._folder, ignore_errors=True)
        return text


def _work(check: Check, context: Context, log: Path) -> None:
    os.setsid()
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Jobs outlive their agent, and must be found.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    if check.uses_gpu:
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        os.environ["CUDA_VISIBLE_DEVICES"] = context.card.visible_as if context.card else ""
    try:
        check.run(context)
        verdict = _Verdict(Status.PASSED)
    except Skipped as skipped:
        verdict = _Verdict(Status.SKIPPED, str(skipped))
    except Exception as error:
        traceback.print_exc()
        reason = str(error) if isinstance(error, TidelaneError) else repr(error)
        verdict = _Verdict(Status.FAILED, reason)
    finally:
        _kill_descendants(psutil.Process())
    context.pipe.send(verdict)


def _kill_descendants(root: psutil.Process) -> None:
    """It waits for them to end, so that the next check finds the GPU empty."""
    deadline_s = time.monotonic() + KILL_WITHIN_S
    while time.monotonic() < deadline_s:
        alive = False
        with suppress(psutil.NoSuchProcess):
            for process in root.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    alive |= process.status() != psutil.STATUS_ZOMBIE
                    process.kill()
        if not alive:
            return
        time.sleep(0.05)
