"""What the hooks for trainers share: stopping all ranks at one step, and finding that step again.

Each call that trains has a folder under `TIDELANE_CHECKPOINT_DIR`. Its index names the checkpoint
that was saved at a stop and the newest one that the framework saved by itself.
"""

import fcntl
import hashlib
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tidelane.torch import saved

TERMINATED = 128 + signal.SIGTERM
_AMBIGUOUS = "ambiguous"
"""A file in a folder whose checkpoints could be taken for those of another call."""

current: "Training | None" = None
_claimed: set[Path] = set()
"""The lock files of all the calls that this process has made."""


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
        output: object,
        world_size: int,
        device: torch.device,
        save: Callable[[Path], tuple[int, Path]],
    ) -> None:
        """`save` writes a checkpoint into a folder, and returns its step and its path.

        A call is known by its `settings`. Where it puts its `output` counts only when another call
        has the same settings, as folds do, since that place may have the time of day in its name.
        """
        self._world_size, self._device, self._save = world_size, device, save
        self._is_first = world_size == 1 or dist.get_rank() == 0
        self._terminated = self._leaving = False
        self._locks = ExitStack()
        root = Path(os.environ["TIDELANE_CHECKPOINT_DIR"]).absolute() / "auto-resume"
        self._by_settings = root / _digest(settings)
        self._by_output = root / _digest(settings, output)
        self._folder: Path = root / self._gather(self._is_first and self._choose_name())[0]

    def latest(self, own: Path | None) -> Checkpoint | None:
        """`own` is the script's choice, which is newer if the job has since run on another node."""
        intact = [checkpoint for checkpoint in self._index().values() if checkpoint.is_intact]
        latest = max(intact, key=lambda checkpoint: checkpoint.step, default=None)
        if latest and own and os.path.exists(own) and own.stat().st_mtime_ns > latest.modified_ns:
            latest = None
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
                self._retire()
        self._locks.close()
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

    def _choose_name(self) -> str:
        """A job may train several times, and each call must find its own checkpoint or none."""
        both = self._by_settings, self._by_output
        folders = [folder for folder in both if _claim(folder, self._locks)]
        return folders[0].name if folders else os.urandom(6).hex()

    def _retire(self) -> None:
        """From now on, only a call with the same output may have this one's checkpoint."""
        (self._by_settings / _AMBIGUOUS).touch()
        (self._by_output / f"{_this_start()}.completed").touch()
        if self._folder == self._by_settings:
            (self._folder / "index.json").replace(self._by_output / "index.json")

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


def _digest(*facts: object) -> str:
    text = repr((os.environ.get("TIDELANE_JOB"), sys.argv, facts))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _claim(folder: Path, locks: ExitStack) -> bool:
    """Whether the folder is one call's alone. Once two calls of one start want it, it never is."""
    lock = folder / f"{_this_start()}.lock"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if lock.with_suffix(".completed").exists() or not _lock(lock, locks):
            (folder / _AMBIGUOUS).touch()
    return not os.path.exists(folder / _AMBIGUOUS)


def _lock(path: Path, locks: ExitStack) -> bool:
    """It goes with the process, since torchrun starts ranks again for a resize without counting."""
    if path in _claimed:
        return False
    _claimed.add(path)
    file = locks.enter_context(path.open("w"))
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _this_start() -> str:
    counts = ("TIDELANE_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return "-".join(["start", *(os.environ.get(name, "0") for name in counts)])


def _after_fork() -> None:
    """A child has nothing to save, and has to obey its parent's `terminate`."""
    global current
    if current:
        current = None
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_after_fork)
