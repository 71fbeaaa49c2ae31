"""The order in which a job's processes get SIGTERM, so that those that can save have time to.

A process with a handler for SIGTERM may save. It gets the signal at once, and so does every process
that it does not need. Those that it needs get theirs when it has ended: its workers, the readers of
its output, and the shells and launchers above it. Shims import this, so it stays light.
"""

import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from tidelane.agent.process_tree import read_proc, signal_descendants, signal_one, stat_fields

POLL_S = 0.005
_DRAIN_S = 0.25
"""How long the readers of a pipe may take to write out what a process said last."""
_LOADER_WORKER = b"pt_data_worker\n"
"""PyTorch's name for them. They have a handler, but all that it does is to die."""


class _Process(NamedTuple):
    parent: int
    threads: int
    handles_sigterm: bool
    is_loader_worker: bool
    inputs: frozenset[str]
    """The pipes that it reads."""
    feeds: frozenset[str]
    """The pipes that it writes."""
    outputs: frozenset[str]
    """The pipes that are its standard output and error."""


class _Job:
    """How the processes of a job depend on each other, read while all of them are stopped."""

    def __init__(self, pids: Iterable[int]) -> None:
        self.processes = {pid: _inspect(pid) for pid in pids if not _has_ended(pid)}
        handlers = self._select(lambda process: process.handles_sigterm)
        self.loader_workers = self._select(lambda process: process.is_loader_worker)
        # The nearest handler above a loader's worker is its trainer. One further up is a launcher,
        # which would pass the signal on to the workers, unless it is there to relay the output.
        trainers = {
            trainer
            for worker in self.loader_workers
            for trainer in [pid for pid in self.ancestors(worker) if pid in handlers][:1]
        }
        launchers = {
            pid for each in trainers for pid in set(self.ancestors(each)) - self.readers(each)
        }
        self.savers = handlers - (launchers - trainers)

    def ancestors(self, pid: int) -> list[int]:
        parent = self.processes[pid].parent
        return [parent, *self.ancestors(parent)] if parent in self.processes else []

    def readers(self, pid: int) -> set[int]:
        """The rest of its pipeline."""
        found = [pid]
        for writer in found:
            outputs = self.processes[writer].outputs
            found += [n for n, p in self.processes.items() if p.inputs & outputs and n not in found]
        return set(found[1:])

    def workers(self, pid: int) -> set[int]:
        """Its children that it sends work to, with all below them that has no handler."""
        own = self.processes[pid]
        found: set[int] = set()
        for other, process in self.processes.items():  # Parents come first.
            is_fed = process.parent == pid and process.inputs & own.feeds
            if other not in self.savers and (is_fed or process.parent in found):
                found.add(other)
        for worker in self.loader_workers:
            line = [worker, *self.ancestors(worker)]
            if pid in line and not self.savers.intersection(line[: line.index(pid)]):
                found.update(line[: line.index(pid)])
        return found

    def _select(self, condition: Callable[[_Process], bool]) -> set[int]:
        return {pid for pid, process in self.processes.items() if condition(process)}


class Termination:
    """Sends the first signals when it is made. `advance` sends the rest as they fall due."""

    def __init__(self, root: int) -> None:
        # Stop all first: the children of a shell that died mid-walk would move and be missed.
        pids = signal_descendants(root, signal.SIGSTOP)
        job = _Job(pids)
        self._needed_by: dict[int, set[int]] = {}
        self._readers: set[int] = set()
        self._ancestors: set[int] = set()
        self._awaitable: dict[int, set[int]] = {}
        """The workers of each saver that it may be waiting for to end."""
        self._ended_at_s: dict[int, float] = {}
        for saver in job.savers:
            readers, workers = job.readers(saver), job.workers(saver)
            ancestors = job.ancestors(saver)
            for pid in {*readers, *ancestors, *workers} - job.savers:
                self._needed_by.setdefault(pid, set()).add(saver)
            self._readers |= readers - job.savers
            self._ancestors.update(ancestors)
            if not workers & job.loader_workers:
                self._awaitable[saver] = workers
        # A shell stays stopped, or it would go on to its next command when the saver ends.
        # One with threads may be serving the ranks, as torchrun does with its store.
        shells = {
            pid
            for pid in self._ancestors.intersection(self._needed_by) - self._readers
            if job.processes[pid].threads == 1
        }
        _send(signal.SIGTERM, [pid for pid in pids if pid not in self._needed_by])
        _send(signal.SIGCONT, [pid for pid in pids if pid not in shells])

    @property
    def done(self) -> bool:
        return not self._needed_by

    def advance(self) -> None:
        now_s = time.monotonic()
        for saver in {saver for each in self._needed_by.values() for saver in each}:
            if saver in self._ended_at_s:
                continue
            if _has_ended(saver):
                self._ended_at_s[saver] = now_s
                # A launcher that saw one rank end would kill the others, or start them again.
                above = self._ancestors - self._readers
                _send(signal.SIGSTOP, [n for n in above if saver in self._needed_by.get(n, ())])
            elif self._awaitable.get(saver) and read_proc(saver, "wchan") == b"do_wait":
                self._release(self._awaitable.pop(saver))
        draining = any(n in self._needed_by and not _has_ended(n) for n in self._readers)
        due_s = now_s - _DRAIN_S * draining
        ended = {saver for saver, at_s in self._ended_at_s.items() if at_s <= due_s}
        self._release([pid for pid, savers in self._needed_by.items() if savers <= ended])

    def finish(self) -> None:
        """Signal all that has been spared so far."""
        self._release(list(self._needed_by))

    def _release(self, pids: Iterable[int]) -> None:
        spared = [pid for pid in pids if self._needed_by.pop(pid, None)]
        _send(signal.SIGTERM, spared)
        _send(signal.SIGCONT, spared)


def _send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        signal_one(pid, number)


def _has_ended(pid: int) -> bool:
    return stat_fields(pid)[0] in b"ZX"


def _inspect(pid: int) -> _Process:
    fields, pipes = stat_fields(pid), _pipes(pid)
    is_loader_worker = read_proc(pid, "comm") == _LOADER_WORKER
    catches = bool(int(fields[31]) >> (signal.SIGTERM - 1) & 1)
    return _Process(
        parent=int(fields[1]),
        threads=int(fields[17]),
        handles_sigterm=catches and not is_loader_worker,
        is_loader_worker=is_loader_worker,
        feeds=frozenset(end.pipe for end in pipes.values() if not end.reads),
        inputs=frozenset(end.pipe for end in pipes.values() if end.reads),
        outputs=frozenset(pipes[stream].pipe for stream in ("1", "2") if stream in pipes),
    )


class _PipeEnd(NamedTuple):
    pipe: str
    reads: bool


def _pipes(pid: int) -> dict[str, _PipeEnd]:
    """By descriptor."""
    ends = {}
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with suppress(OSError):
                if (target := os.readlink(link)).startswith("pipe:"):
                    mode = link.stat(follow_symlinks=False).st_mode
                    ends[link.name] = _PipeEnd(target, reads=bool(mode & 0o400))
    return ends
