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
from tidelane.batch.flags import flags, read_flags
from tidelane.batch.link import Link, in_background
from tidelane.batch.plan import FOLDER_VARIABLE, VERDICT_S, Plan, compressed
from tidelane.batch.steps import Request, Seat, take_seats
from tidelane.batch.streams import file_name, open_output
from tidelane.batch.tasks import CHUNK_BYTES

_READ = flags("""
    nodes,N= ntasks,n= ntasks-per-node= tasks-per-node= nodelist,w= exclude,x= relative,r=
    cpus-per-task,c= gres= gpus,G= gpus-per-node= gpus-per-task= gpu-bind= overlap label,l
    kill-on-bad-exit,K? wait,W= output,o= error,e= open-mode= chdir,D= export= jobid= mpi=
    unbuffered,u exclusive? exact whole quiet,Q verbose,v preserve-env,E job-name,J=
""")
_IGNORED = flags("""
    account,A= partition,p= qos,q= time,t= mem= mem-per-cpu= mem-per-gpu= cpus-per-gpu= cpu-bind=
    cpu_bind= mem-bind= hint= threads-per-core= accel-bind= distribution,m= oversubscribe,s
    overcommit,O no-kill,k? network= cpu-freq= gpu-freq= gres-flags= pty
""")
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Step:
    def __init__(self, plan: Plan, options: dict[str, str]) -> None:
        self._plan, self._options = plan, options
        self._links: list[Link] = []
        self._files: dict[str, BinaryIO] = {}
        self._writing, self._stopping = threading.Lock(), threading.Event()
        self._codes: list[int] = []
        self._cut_short = False

    def run(self, command: list[str], number: int, seats: list[Seat]) -> int:
        base, options = self._plan.env, self._options
        # Only what the script changed travels, so each task keeps its own node's NODE_RANK.
        changed = {name: value for name, value in os.environ.items() if base.get(name) != value}
        del changed[FOLDER_VARIABLE]
        for pair in options.get("export", "").split(","):
            name, equals, value = pair.partition("=")
            if equals:
                changed[name] = value
        changed.update(self._step_variables(number, seats))
        cwd, readers = os.path.abspath(options.get("chdir", ".")), []
        unset = [name for name in base if name not in os.environ]
        ranks = sorted({seat.rank for seat in seats})
        for task, seat in enumerate(seats):
            env = {
                **changed,
                "SLURM_PROCID": str(task),
                "SLURM_LOCALID": str(seat.local),
                "SLURM_NODEID": str(ranks.index(seat.rank)),
                "SLURMD_NODENAME": self._plan.nodes[seat.rank],
            }
            sinks = self._sinks({**os.environ, **env})
            try:
                node = link.call(*self._plan.doors[seat.rank], f"task {self._plan.key}")
                node.send(command=command, cwd=cwd, env=env, unset=unset, gpus=seat.gpus)
            except OSError:
                return self._lost(seat)
            self._links.append(node)
            label = f"{task:{len(str(len(seats) - 1))}}: " if "label" in options else ""
            readers.append(threading.Thread(target=self._read, args=(node, seat, sinks, label)))
        for forwarded in _FORWARDED:
            signal.signal(forwarded, lambda number, _: in_background(self._forward, number))
        in_background(self._broadcast_input)
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join()
        return max(self._codes)

    def _step_variables(self, number: int, seats: list[Seat]) -> dict[str, str]:
        ranks = sorted({seat.rank for seat in seats})
        counts = compressed([sum(seat.rank == rank for seat in seats) for rank in ranks])
        values = {
            "STEP_ID STEPID": number,
            "NTASKS NPROCS STEP_NUM_TASKS": len(seats),
            "NNODES STEP_NUM_NODES": len(ranks),
            "TASKS_PER_NODE STEP_TASKS_PER_NODE": counts,
            "STEP_NODELIST": ",".join(self._plan.nodes[rank] for rank in ranks),
            "LAUNCH_NODE_IPADDR": self._plan.doors[0][0],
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

    def _read(self, node: Link, seat: Seat, sinks: dict[str, BinaryIO], label: str) -> None:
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
            code = self._lost(seat)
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

    def _lost(self, seat: Seat) -> int:
        """Failing at once would fail the script, where a lost node should only requeue it."""
        if not self._stopping.is_set():
            print(
                f"srun: lost the node {self._plan.nodes[seat.rank]}.", file=sys.stderr, flush=True
            )
        self._stopping.wait(VERDICT_S)
        return 1


def main(words: list[str]) -> int:
    folder = os.environ[FOLDER_VARIABLE]
    plan = Plan.load(folder)
    try:
        given, command = read_flags(words, {**_READ, **_IGNORED})
        options = {name: value for name, value, _ in given}
        if "kill-on-bad-exit" in options:
            options["kill-on-bad-exit"] = options["kill-on-bad-exit"] or "1"
        request = _request(plan, options)
        if not command or ":" in command[:1]:
            raise ValueError("it needs one command to run")
        if ignored := [f"--{name}" for name in options if name in _IGNORED]:
            print(f"srun: warning: ignoring {', '.join(ignored)}.", file=sys.stderr, flush=True)
        return Step(plan, options).run(command, *take_seats(folder, plan, request))
    except (ValueError, OSError) as error:
        print(f"srun: {str(error).rstrip('.')}.", file=sys.stderr)
        return 1


def _request(plan: Plan, options: dict[str, str]) -> Request:
    def number(name: str, text: str | None = None) -> int | None:
        text = options.get(name) if text is None else text
        if text is not None and not text.isdecimal():
            raise ValueError(f"--{name}: {options[name]!r} is not a count")
        return None if text is None else int(text)

    def gpus(name: str) -> int | None:
        return number(name, options[name].rpartition(":")[2]) if name in options else None

    def ranks(name: str) -> tuple[int, ...]:
        known = {n: rank for names in (plan.hosts(), plan.nodes) for rank, n in enumerate(names)}
        hosts = list(filter(None, options.get(name, "").split(",")))
        if strangers := [host for host in hosts if host not in known and name == "nodelist"]:
            raise ValueError(f"--nodelist: {strangers[0]} is not one of {','.join(plan.nodes)}")
        return tuple(known[host] for host in hosts if host in known)

    if options.get("mpi", "none") != "none":
        raise ValueError("--mpi: Tidelane has no PMI server. Start MPI programs with mpirun")
    if options.get("export", "ALL").split(",")[0].upper() != "ALL":
        raise ValueError("--export: tasks always get the script's variables. Begin it with ALL")
    number("wait")
    per_node = gpus("gpus-per-node")
    for gres in options.get("gres", "").split(","):
        if gres == "none" or gres.split(":")[0] == "gpu":
            count = gres.rpartition(":")[2]
            per_node = int(count) if count.isdecimal() else int(gres != "none")
    return Request(
        nodes=number("nodes", options.get("nodes", "0").partition("-")[0]) or 0,
        tasks=number("ntasks") or 0,
        tasks_per_node=number("ntasks-per-node") or number("tasks-per-node") or 0,
        wanted=ranks("nodelist"),
        barred=(*ranks("exclude"), *range(min(number("relative") or 0, len(plan.nodes)))),
        gpus=gpus("gpus"),
        gpus_per_node=per_node,
        gpus_per_task=gpus("gpus-per-task"),
        bind_gpus=options["gpu-bind"] != "none" if "gpu-bind" in options else plan.bind_gpus,
        overlap="overlap" in options,
    )
