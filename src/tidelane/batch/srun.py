"""`srun COMMAND` inside a script: tasks on the job's nodes, with their output brought back."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import BinaryIO

from tidelane.batch import link
from tidelane.batch.link import MemberLink, in_background
from tidelane.batch.plan import FOLDER_VARIABLE, REQUEUE_WAIT_S, BatchPlan, compressed
from tidelane.batch.srun_options import ignored_in, read_options, request_of
from tidelane.batch.steps import TaskPlacement, reserve_placements
from tidelane.batch.streams import file_name, open_output
from tidelane.batch.tasks import CHUNK_BYTES

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Step:
    def __init__(self, plan: BatchPlan, options: dict[str, str]) -> None:
        self._plan, self._options = plan, options
        self._links: list[MemberLink] = []
        self._files: dict[str, BinaryIO] = {}
        self._writing, self._stopping = threading.Lock(), threading.Event()
        self._codes: list[int] = []
        self._cut_short = False

    def run(self, command: list[str], number: int, placements: list[TaskPlacement]) -> int:
        base, options = self._plan.env, self._options
        # Only what the script changed travels, so each task keeps its own node's NODE_RANK.
        changed = {name: value for name, value in os.environ.items() if base.get(name) != value}
        folder = changed.pop(FOLDER_VARIABLE)
        for pair in options.get("export", "").split(","):
            name, equals, value = pair.partition("=")
            if equals:
                changed[name] = value
        changed.update(self._step_variables(number, placements))
        cwd, readers = os.path.abspath(options.get("chdir", ".")), []
        unset = [name for name in base if name not in os.environ]
        ranks = sorted({placement.rank for placement in placements})
        for task, placement in enumerate(placements):
            env = {
                **changed,
                "SLURM_PROCID": str(task),
                "SLURM_LOCALID": str(placement.local),
                "SLURM_NODEID": str(ranks.index(placement.rank)),
                "SLURMD_NODENAME": self._plan.nodes[placement.rank],
            }
            sinks = self._sinks({**os.environ, **env})
            try:
                node = link.call(*self._plan.endpoints[placement.rank], f"task {self._plan.key}")
                node.send(
                    command=command,
                    cwd=cwd,
                    env=env,
                    unset=unset,
                    gpus=placement.gpus,
                    folder=folder,
                )
            except OSError:
                return self._lost(placement)
            self._links.append(node)
            label = f"{task:{len(str(len(placements) - 1))}}: " if "label" in options else ""
            readers.append(
                threading.Thread(target=self._read, args=(node, placement, sinks, label))
            )
        for forwarded in _FORWARDED:
            signal.signal(forwarded, lambda number, _: in_background(self._forward, number))
        in_background(self._broadcast_input)
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join()
        return max(self._codes)

    def _step_variables(self, number: int, placements: list[TaskPlacement]) -> dict[str, str]:
        ranks = sorted({placement.rank for placement in placements})
        counts = compressed(
            [sum(placement.rank == rank for placement in placements) for rank in ranks]
        )
        values = {
            "STEP_ID STEPID": number,
            "NTASKS NPROCS STEP_NUM_TASKS": len(placements),
            "NNODES STEP_NUM_NODES": len(ranks),
            "TASKS_PER_NODE STEP_TASKS_PER_NODE": counts,
            "STEP_NODELIST": ",".join(self._plan.nodes[rank] for rank in ranks),
            "LAUNCH_NODE_IPADDR": self._plan.endpoints[0][0],
            "CPUS_PER_TASK": self._options.get("cpus-per-task"),
        }
        named = ((name, value) for names, value in values.items() for name in names.split())
        return {f"SLURM_{name}": str(value) for name, value in named if value is not None}

    def _sinks(self, env: dict[str, str]) -> dict[str, BinaryIO]:
        sinks = {"output": sys.stdout.buffer, "error": sys.stderr.buffer}
        mode = self._options.get("open-mode")
        for stream in sinks:
            if pattern := self._options.get(stream) or self._options.get("output"):
                name = os.devnull if pattern == "none" else file_name(pattern, env)
                if name not in self._files:
                    append = mode == "append" if mode else self._plan.append
                    self._files[name] = open_output(name, append)
                sinks[stream] = self._files[name]
        return sinks

    def _read(
        self, node: MemberLink, placement: TaskPlacement, sinks: dict[str, BinaryIO], label: str
    ) -> None:
        """Output goes on in whole lines, so that the tasks' lines do not run into each other."""
        partial = dict.fromkeys(sinks, b"")
        raw = not label and ("unbuffered" in self._options or len(self._links) == 1)
        try:
            while "exit_code" not in (message := node.receive())[0]:
                stream = message[0]["stream"]
                data = partial[stream] + message[1]
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                end = len(data) if raw or (not end and len(data) > CHUNK_BYTES) else end
                self._write(sinks[stream], label, data[:end])
                partial[stream] = data[end:]
            code = message[0]["exit_code"]
        except OSError:
            code = self._lost(placement)
        for stream, data in partial.items():
            self._write(sinks[stream], label, data + b"\n" * bool(data and label))
        if not self._cut_short:
            self._codes.append(code)
        if code and self._options.get("kill-on-bad-exit", "0") != "0":
            self._kill()
        elif wait_s := int(self._options.get("wait") or 0):
            in_background(self._kill, wait_s)

    def _write(self, sink: BinaryIO, label: str, data: bytes) -> None:
        if label:
            data = b"".join(label.encode() + line for line in data.splitlines(keepends=True))
        try:
            with self._writing:
                sink.write(data)
                sink.flush()
        except OSError:
            self._forward(signal.SIGPIPE)

    def _kill(self, after_s: float = 0) -> None:
        if after_s:
            time.sleep(after_s)
        else:
            self._cut_short = True  # The task that failed gives the exit code.
        self._forward(signal.SIGKILL)

    def _forward(self, number: int) -> None:
        if number == signal.SIGTERM:
            self._stopping.set()
        for node in self._links:
            node.tell(signal=number)

    def _broadcast_input(self) -> None:
        with suppress(OSError):
            while data := os.read(0, CHUNK_BYTES):
                for node in self._links:
                    node.tell(data)
        for node in self._links:
            node.tell()

    def _lost(self, placement: TaskPlacement) -> int:
        """Failing at once would fail the script, where a lost node should only requeue it."""
        if not self._stopping.is_set():
            print(
                f"srun: lost the node {self._plan.nodes[placement.rank]}.",
                file=sys.stderr,
                flush=True,
            )
        self._stopping.wait(REQUEUE_WAIT_S)
        return 1


def main(words: list[str]) -> int:
    folder = os.environ[FOLDER_VARIABLE]
    plan = BatchPlan.load(folder)
    try:
        options, command = read_options(words, plan)
        request = request_of(plan, options)
        if ignored := ignored_in(options):
            print(f"srun: warning: ignoring {', '.join(ignored)}.", file=sys.stderr, flush=True)
        return Step(plan, options).run(command, *reserve_placements(folder, plan, request))
    except (ValueError, OSError) as error:
        end = "" if str(error).endswith((".", "?")) else "."
        print(f"srun: {error}{end}", file=sys.stderr)
        return 1
