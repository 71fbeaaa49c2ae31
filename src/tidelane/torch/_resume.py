"""What the hooks for trainers share: stopping all ranks at one step, and finding that step again.

Each call that trains has a folder under `TIDELANE_CHECKPOINT_DIR`. Its index names the checkpoint
that was saved at a stop and the newest one that the framework saved by itself.
"""

import hashlib
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tidelane.torch import saved

TERMINATED = 128 + signal.SIGTERM

current: "Training | None" = None


class Checkpoint(NamedTuple):
    step: int
    path: str
    modified_ns: int

    @property
    def is_intact(self) -> bool:
        """The framework may have deleted it since, and another job may have written over it."""
        return os.path.exists(self.path) and os.stat(self.path).st_mtime_ns == self.modified_ns


def is_wanted(world_size: int) -> bool:
    """A program that handles SIGTERM by itself has its own way to save and to resume."""
    return (
        bool(os.environ.get("TIDELANE_CHECKPOINT_DIR"))
        and os.environ.get("TIDELANE_AUTO_RESUME") != "0"
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        and (world_size == 1 or dist.is_initialized())
    )


def save_mid_step() -> None:
    """Save the last whole step and exit, if a trainer runs. For ranks that cannot end this one."""
    if current:
        current.leave()


class Training:
    """One call of `train` or `fit`. Every rank makes the same calls, in the same order."""

    def __init__(
        self,
        settings: object,
        world_size: int,
        device: torch.device,
        save: Callable[[Path], tuple[int, Path]],
    ) -> None:
        """`save` writes a checkpoint into a folder, and returns its step and its path."""
        self._world_size, self._device, self._save = world_size, device, save
        self._is_first = world_size == 1 or dist.get_rank() == 0
        self._terminated = self._leaving = False
        self._root = Path(os.environ["TIDELANE_CHECKPOINT_DIR"]).absolute() / "auto-resume"
        self._folder = self._root / self._gather(self._name(settings))[0]

    def latest(self) -> Checkpoint | None:
        intact = [checkpoint for checkpoint in self._index().values() if checkpoint.is_intact]
        latest = max(intact, key=lambda checkpoint: checkpoint.step, default=None)
        if len({each and each.step for each in self._gather(latest)}) > 1:
            self._say(
                f"not every node sees the checkpoint in {self._folder}, so it cannot resume. "
                "Set TIDELANE_CHECKPOINT_DIR to a folder that the nodes share"
            )
            return None
        if latest:
            self._say(f"resuming at step {latest.step} from {latest.path}")
        return latest

    def begin(self) -> None:
        global current
        current = self
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def end(self, completed: bool) -> None:
        global current
        current = None
        if self._leaving:
            return  # A launcher may send a second SIGTERM, which must not cut the exit short.
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if completed and self._is_first:
            with suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                (self._folder / _completion_mark()).touch()
        if self._terminated:
            signal.raise_signal(signal.SIGTERM)

    def must_leave(self) -> bool:
        """Whether any rank has been told to stop."""
        if self._world_size == 1:
            return self._terminated
        votes = torch.tensor([int(self._terminated)], device=self._device)
        dist.all_reduce(votes)
        return bool(votes.item())

    def leave(self, exit_with: type[SystemExit] = SystemExit) -> None:
        self._leaving = True
        before = self._index().get("stop")
        folder = self._folder / self._gather(f"stop-{os.urandom(4).hex()}")[0]
        folder.mkdir(parents=True, exist_ok=True)
        step, path = self._save(folder)
        self._record("stop", step, path)
        self._say(f"saved step {step} to {path}")
        if self._is_first and before:
            shutil.rmtree(self._folder / Path(before.path).parent.name, ignore_errors=True)
        self._gather(None)  # A launcher kills the other ranks as soon as one has exited.
        raise exit_with(TERMINATED)

    def note(self, step: int, path: Path) -> None:
        """The framework has saved a checkpoint of its own, from which it can resume."""
        if not self._leaving:
            with suppress(OSError):
                self._record("periodic", step, path)

    def _record(self, kind: str, step: int, path: Path) -> None:
        if kind == "stop":
            self._gather(None)  # Each rank writes a part.
        if self._is_first:
            checkpoint = Checkpoint(step, str(path.absolute()), path.stat().st_mtime_ns)
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._folder / "index.new"
            draft.write_text(json.dumps(self._index() | {kind: checkpoint}))
            draft.replace(self._folder / "index.json")
        saved()

    def _index(self) -> dict[str, Checkpoint]:
        try:
            index = json.loads((self._folder / "index.json").read_text())
        except (OSError, ValueError):
            return {}
        # Of two at one step, the one from the stop comes first, since it holds more.
        return {kind: Checkpoint(*index[kind]) for kind in ("stop", "periodic") if kind in index}

    def _name(self, settings: object) -> str:
        """A job may train several times, and each must find its own checkpoint and no other.

        Those that look the same are told apart by how many of them this start has completed.
        """
        facts = (os.environ.get("TIDELANE_JOB"), sys.argv, settings)
        digest, number = hashlib.sha256(repr(facts).encode()).hexdigest()[:12], 0
        while os.path.exists(self._root / f"{digest}-{number}" / _completion_mark()):
            number += 1
        return f"{digest}-{number}"

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self._world_size
        if self._world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def _on_sigterm(self, *_: Any) -> None:
        self._terminated = True

    def _say(self, text: str) -> None:
        if self._is_first:
            print(f"tidelane: {text}", file=sys.stderr, flush=True)


@contextmanager
def replaced(target: object, **attributes: object) -> Iterator[None]:
    """Give one object other attributes for a while."""
    before = {name: vars(target)[name] for name in attributes if name in vars(target)}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(target)[name]
        vars(target).update(before)


def _completion_mark() -> str:
    starts = ("TIDELANE_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return "-".join(["completed", *(os.environ.get(name, "0") for name in starts)])


def _after_fork() -> None:
    """A child has nothing to save, and has to obey its parent's `terminate`."""
    global current
    if current:
        current = None
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_after_fork)
