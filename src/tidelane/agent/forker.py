"""The parent of an agent's shims. Shims import this, so it stays light.

Starting Python for each job would take longer than the rest of a hand-over. So the agent starts
this process once, and it forks a shim for each folder and listening socket that it is sent.

It stays for as long as it has shims, even without its agent. It continues a shim that is stopped.
It also holds each job's socket and pipe, so after a shim's death no output is lost, and an agent
that connects waits until the job's processes are gone.
"""

import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple


class Job(NamedTuple):
    folder: str
    listener: int
    output: int
    """The reading end of the pipe that takes its standard output and error."""


class Forker:
    def __init__(self, supervise: Callable[[Job, int], None], recover: Callable[[Job], None]):
        """Both run in a process of their own. `supervise` also gets the pipe's writing end."""
        self._supervise, self._recover = supervise, recover
        self._jobs: dict[int, Job] = {}
        """By the process id of their shim."""

    def serve(self, agent: socket.socket) -> None:
        signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        sources = [signals, agent.fileno()]
        while self._jobs or agent.fileno() in sources:
            if signals in select.select(sources, [], [])[0]:
                os.read(signals, 4096)
                self._reap()
                continue
            folder, listeners, _, _ = socket.recv_fds(agent, 4096, 1)
            if not folder:
                sources.remove(agent.fileno())
                # Whoever reads the agent's output must not wait for this process.
                os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
            elif listeners:
                self._start(os.fsdecode(folder), listeners[0])

    def _start(self, folder: str, listener: int) -> None:
        """If it fails, the closed socket tells the agent."""
        opened = [listener]
        try:
            opened += os.pipe()
            job, stream = Job(folder, listener, opened[1]), opened[2]
            self._jobs[_fork(lambda job: self._supervise(job, stream), job, stream)] = job
            opened = [stream]
        except OSError as error:
            print(f"cannot start a shim: {error.strerror}", file=sys.stderr)
        for descriptor in opened:
            os.close(descriptor)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = changed
                if os.WIFSTOPPED(status):
                    os.kill(pid, signal.SIGCONT)
                elif job := self._jobs.pop(pid, None):
                    if status:
                        with suppress(OSError):  # Then the agent does it.
                            _fork(self._recover, job)
                    os.close(job.listener)
                    os.close(job.output)


def _fork(work: Callable[[Job], None], job: Job, *also_kept: int) -> int:
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *also_kept}:
            if descriptor not in (job.listener, job.output):
                os.closerange(descriptor, descriptor + 1)
        # Copies get the lowest numbers, and `select` takes none above 1023.
        own = Job(job.folder, os.dup(job.listener), os.dup(job.output))
        os.close(job.listener)
        os.close(job.output)
        work(own)
        os._exit(0)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
