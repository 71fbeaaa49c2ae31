"""The tasks that `srun` starts on one member's node."""

from __future__ import annotations

import os
import queue
import signal
import subprocess
import threading
import time
from contextlib import suppress

from tidelane.batch.link import MemberLink, in_background

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

VISIBILITY = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
CHUNK_BYTES = 65536
_LEFTOVERS_S = 2


def exit_code(status: int) -> int:
    return status if status >= 0 else 128 - status


class StepTasks:
    def __init__(self, env: dict[str, str], folder: str) -> None:
        self._env, self._folder = env, folder
        self._running: set[subprocess.Popen[bytes]] = set()
        self.stopping = threading.Event()
        """Set once the node has told every process of the job to stop."""

    def signal(self, number: int) -> None:
        for process in list(self._running):
            _signal(process, number)

    def wait(self) -> None:
        while self._running:
            time.sleep(0.02)

    def run(self, link: MemberLink, order: dict[str, Any]) -> None:
        """One task, for as long as the `srun` at the other end lasts."""
        try:
            process = subprocess.Popen(
                order["command"],
                cwd=order["cwd"],
                env=self._environment(order),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            link.send(f"srun: {error.filename}: {error.strerror}\n".encode(), stream="error")
            link.send(exit_code=127)
            return
        self._running.add(process)
        in_background(self._obey, link, process)
        streams = {"output": process.stdout, "error": process.stderr}
        pumps = [in_background(_pump, pipe, name, link) for name, pipe in streams.items()]
        code = exit_code(process.wait())
        for pump in pumps:
            pump.join(None if self.stopping.is_set() else _LEFTOVERS_S)
        # As in Slurm, what a task leaves behind ends with it.
        _signal(process, signal.SIGKILL)
        for pump in pumps:
            pump.join(None if self.stopping.is_set() else 30 * _LEFTOVERS_S)
        link.tell(exit_code=code)
        self._running.discard(process)

    def _environment(self, order: dict[str, Any]) -> dict[str, str]:
        env = {name: value for name, value in self._env.items() if name not in order["unset"]}
        env.update(order["env"])
        if "PATH" in env:  # Each node keeps Slurm's commands in a folder of its own.
            env["PATH"] = env["PATH"].replace(order["folder"], self._folder)
        for name in VISIBILITY:
            if name in self._env:
                own = self._env[name].split(",")
                chosen = order["gpus"] if order["gpus"] is not None else range(len(own))
                env[name] = ",".join(own[place] for place in chosen if place < len(own))
        return env

    def _obey(self, link: MemberLink, process: subprocess.Popen[bytes]) -> None:
        chunks: queue.Queue[bytes] = queue.Queue(maxsize=256)
        in_background(_feed, chunks, process.stdin)
        with suppress(OSError):
            while True:
                message, data = link.receive()
                if "signal" not in message:
                    chunks.put(data)
                elif not (self.stopping.is_set() and message["signal"] == signal.SIGTERM):
                    _signal(process, message["signal"])
        if process in self._running and not self.stopping.is_set():
            _signal(process, signal.SIGKILL)
        chunks.put(b"")


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(OSError):
        os.killpg(process.pid, number)


def _pump(pipe: IO[bytes], stream: str, link: MemberLink) -> None:
    with pipe:
        while data := pipe.read(CHUNK_BYTES):
            link.tell(data, stream=stream)


def _feed(chunks: queue.Queue[bytes], pipe: IO[bytes]) -> None:
    with pipe:
        while data := chunks.get():
            with suppress(OSError):
                while data:
                    data = data[pipe.write(data) :]
