"""Several gateway processes on one port. Each has its own link, so the server adds them up."""

import logging
import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from tidelane.host.log_format import configure_logging
from tidelane.model.errors import TidelaneError

RESTART_AFTER_S = 0.5
POLL_S = 0.1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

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
        self._work, self._signals = work, 0
        self._context = multiprocessing.get_context("fork")
        self._refusals: multiprocessing.SimpleQueue[str] = self._context.SimpleQueue()
        self._lifeline, self._lifeline_end = os.pipe()

    def run(self) -> None:
        """Replace workers that die, until a signal. A second signal does not wait for streams."""
        configure_logging()
        self._processes = [self._start(index, False) for index in range(len(self._listeners))]
        for number in _STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        refusal = None
        while not self._signals and refusal is None:
            wait([process.sentinel for process in self._processes], POLL_S)
            dead = [
                index for index, process in enumerate(self._processes) if not process.is_alive()
            ]
            if not self._refusals.empty():
                refusal = self._refusals.get()
            elif dead:
                self._replace(dead)
        os.close(self._lifeline_end)
        for listener in self._listeners:
            listener.close()
        for process in self._processes:
            process.join()
        if refusal:
            raise TidelaneError(refusal)

    def _on_signal(self, *_: object) -> None:
        self._signals += 1
        if self._signals > 1:
            for process in self._processes:
                process.kill()

    def _replace(self, dead: list[int]) -> None:
        time.sleep(RESTART_AFTER_S)
        for index in dead if not self._signals else ():
            log.warning("Worker %d ended with %s", index, self._processes[index].exitcode)
            self._processes[index] = self._start(index, True)

    def _start(self, index: int, restarted: bool) -> BaseProcess:
        worker = Worker(self._listeners[index], index, restarted, self._lifeline)
        process = self._context.Process(target=self._in_child, args=(worker,))
        process.start()
        return process

    def _in_child(self, worker: Worker) -> None:
        os.setpgid(0, 0)  # So that Ctrl-C reaches only the parent.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.close(self._lifeline_end)
        for listener in self._listeners:
            if listener is not worker.listener:
                listener.close()
        try:
            self._work(worker)
        except TidelaneError as error:
            self._refusals.put(str(error))
