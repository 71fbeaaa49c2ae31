"""Several gateway processes on one port. Each has its own link, so the server adds them up."""

import logging
import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from tidelane.model.errors import TidelaneError

RESTART_AFTER_S = 0.5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Worker:
    listener: socket.socket
    index: int = 0
    restarted: bool = False
    lifeline: int | None = None
    """A pipe that closes when the parent is told to stop, or dies."""


class Workers:
    def __init__(self, listener: socket.socket, count: int, work: Callable[[Worker], None]) -> None:
        # Binding alone first proved that the port is free, which SO_REUSEPORT would not notice.
        address, family = listener.getsockname(), listener.family
        listener.close()
        self._listeners = [
            socket.create_server(address, family=family, backlog=2048, reuse_port=True)
            for _ in range(count)
        ]
        self._work = work
        self._context = multiprocessing.get_context("fork")
        self._refusals: multiprocessing.SimpleQueue[str] = self._context.SimpleQueue()
        self._lifeline, self._lifeline_end = os.pipe()

    def run(self) -> None:
        """Replace workers that die, until a signal. A second signal does not wait for streams."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        processes: list[BaseProcess] = []
        try:
            processes.extend(self._start(index, False) for index in range(len(self._listeners)))
            while self._refusals.empty():
                for index, process in enumerate(processes):
                    if not process.is_alive():
                        log.warning("Worker %d ended with %s", index, process.exitcode)
                        time.sleep(RESTART_AFTER_S)
                        processes[index] = self._start(index, True)
                wait([process.sentinel for process in processes])
            raise TidelaneError(self._refusals.get())
        except KeyboardInterrupt:
            pass
        finally:
            self._stop(processes)

    def _stop(self, processes: list[BaseProcess]) -> None:
        with suppress(KeyboardInterrupt):
            os.close(self._lifeline_end)
            for listener in self._listeners:
                listener.close()
            for process in processes:
                process.join()
        for process in processes:
            process.kill()

    def _start(self, index: int, restarted: bool) -> BaseProcess:
        worker = Worker(self._listeners[index], index, restarted, self._lifeline)
        process = self._context.Process(target=self._in_child, args=(worker,))
        process.start()
        return process

    def _in_child(self, worker: Worker) -> None:
        os.setpgid(0, 0)  # So that Ctrl-C reaches only the parent.
        os.close(self._lifeline_end)
        for listener in self._listeners:
            if listener is not worker.listener:
                listener.close()
        try:
            self._work(worker)
        except TidelaneError as error:
            self._refusals.put(str(error))
