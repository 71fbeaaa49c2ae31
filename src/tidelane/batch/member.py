"""One node of a script's job. The first runs the script; the others wait for its tasks."""

from __future__ import annotations

import base64
import errno
import json
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
import time
import zlib
from contextlib import ExitStack, suppress

from tidelane.batch import link
from tidelane.batch.commands import COMMANDS
from tidelane.batch.link import MemberLink, in_background
from tidelane.batch.plan import FOLDER_VARIABLE, PLAN_VARIABLE, REQUEUE_WAIT_S, BatchPlan
from tidelane.batch.streams import file_name, open_output
from tidelane.batch.tasks import CHUNK_BYTES, StepTasks, exit_code

JOIN_S = 900
"""How long members wait for each other. A node may have an image to pull."""
_KILL_AFTER_S = 30


class BatchMember:
    def __init__(self, plan: BatchPlan, folder: str) -> None:
        self._plan, self._folder = plan, folder
        self._env = {**plan.env, **os.environ}
        self._tools = os.path.join(folder, "bin")
        self._env["PATH"] = ":".join(filter(None, (self._tools, plan.path, os.environ.get("PATH"))))
        self._address = os.environ["MASTER_ADDR"] if len(plan.nodes) > 1 else "127.0.0.1"
        self._tasks = StepTasks(self._env, folder)
        self._others: list[MemberLink] = []
        self._script: queue.Queue[subprocess.Popen[bytes]] = queue.Queue()
        self._prepared, self._requeued = threading.Event(), threading.Event()
        self._leaving = threading.Event()
        """Set by a notice of eviction, and by the stop that follows it."""
        signal.signal(signal.SIGTERM, lambda *_: self._stop())
        if plan.signal:
            signal.signal(signal.SIGURG, lambda *_: in_background(self._take_notice))

    def follow(self, rank: int) -> int:
        deadline = time.monotonic() + JOIN_S
        while True:
            with suppress(OSError):
                first = link.call(self._address, self._plan.port, f"join {self._plan.key}")
                break
            if self._leaving.wait(0.1) or time.monotonic() > deadline:
                return _fail(f"cannot reach the first node at {self._address}:{self._plan.port}")
        try:
            first.send(rank=rank, endpoint=self._listen(first.own_address))
            self._prepare(first.receive()[0]["endpoints"])
            while number := first.receive()[0].get("signal"):
                self._tasks.signal(number)
        except OSError:
            self._leaving.wait(REQUEUE_WAIT_S)
        if self._tasks.stopping.is_set():
            self._tasks.wait()
        return 0

    def lead(self) -> int:
        plan = self._plan
        if not plan.requeue and os.environ.get("SLURM_RESTART_COUNT"):
            return _fail("it was interrupted, and --no-requeue forbids running it again")
        try:
            absent = self._gather()
        except OSError as error:
            _fail(f"cannot listen on {self._address}:{plan.port}: {error.strerror}")
            return plan.requeue_code if error.errno == errno.EADDRINUSE else 1
        if absent:
            return _fail(f"{', '.join(absent)} did not reach {self._address}:{plan.port}")
        try:
            code = self._run_script()
        except OSError as error:
            code = _fail(f"{error.filename}: {error.strerror}")
        if not self._leaving.is_set():
            for other in self._others:
                other.tell(done=True)
        if self._requeued.is_set():
            return plan.requeue_code
        return 1 if code == plan.requeue_code else code

    def _stop(self) -> None:
        self._tasks.stopping.set()
        self._leaving.set()

    def _take_notice(self) -> None:
        """Each node's agent gives it, so each member signals only its own processes."""
        self._leaving.set()
        number = signal.Signals[f"SIG{self._plan.signal}"]
        if not self._plan.signal_script:
            self._tasks.signal(number)
        elif not self._script.empty():
            self._signal(number, "script")

    def _listen(self, address: str) -> tuple[str, int]:
        return address, link.listen(address, 0, f"task {self._plan.key}", self._serve)

    def _serve(self, caller: MemberLink) -> None:
        order, _ = caller.receive()
        self._prepared.wait()
        if "requeue" in order:
            self._requeued.set()
            caller.tell()
        elif "signal" in order:
            self._signal(order["signal"], order["to"])
            caller.tell()
        else:
            self._tasks.run(caller, order)

    def _gather(self) -> list[str]:
        """Wait for the other members, and return those that never came."""
        plan, deadline = self._plan, time.monotonic() + JOIN_S
        endpoints = {0: self._listen(self._address)}
        arrivals: queue.Queue[MemberLink] = queue.Queue()
        if len(plan.nodes) > 1:
            link.listen(self._address, plan.port, f"join {plan.key}", arrivals.put)
        while len(endpoints) < len(plan.nodes):
            if self._leaving.is_set() or time.monotonic() > deadline:
                return [node for rank, node in enumerate(plan.nodes) if rank not in endpoints]
            with suppress(queue.Empty, OSError):
                other = arrivals.get(timeout=0.1)
                hello, _ = other.receive()
                endpoints[hello["rank"]] = hello["endpoint"]
                self._others.append(other)
        plan.endpoints = [endpoints[rank] for rank in sorted(endpoints)]
        for other in self._others:
            other.tell(endpoints=plan.endpoints)
        return []

    def _run_script(self) -> int:
        plan, env = self._plan, self._env
        self._prepare(plan.endpoints)
        names = [file_name(pattern, env) for pattern in (plan.output, plan.error or plan.output)]
        ended = threading.Event()
        with ExitStack() as stack:
            files = {name: stack.enter_context(open_output(name, plan.append)) for name in names}
            echoes = [
                in_background(_echo, n, f.tell(), ended)
                for n, f in files.items()
                if os.path.isfile(n)
            ]
            script = subprocess.Popen(
                [*_interpreter(plan.script), os.path.join(self._folder, "script"), *plan.arguments],
                env=env,
                stdin=stack.enter_context(open(file_name(plan.input or os.devnull, env), "rb")),
                stdout=files[names[0]],
                stderr=files[names[1]],
                start_new_session=True,
            )
        self._script.put(script)
        if self._leaving.is_set():
            script.terminate()
        if plan.signal_after_s:
            in_background(self._warn)
        in_background(self._end_if_requeued, script)
        code = exit_code(script.wait())
        if self._tasks.stopping.is_set():
            # A shell dies of SIGTERM at once, while its children use the grace to save their work.
            self._tasks.wait()
            _await_group(script.pid)
        ended.set()
        for echo in echoes:
            echo.join()
        return code

    def _prepare(self, endpoints: list[tuple[str, int]]) -> None:
        """Write the script, Slurm's commands and what they need to know to the folder."""
        os.mkdir(self._tools)
        # Debian's sh would drop the functions that the script exports. -p skips $BASH_ENV.
        places = (os.path.join(folder, "bash") for folder in os.get_exec_path())
        shell = next((f"{bash} -p" for bash in places if os.access(bash, os.X_OK)), "/bin/sh")
        code = f"import sys; sys.path.insert(0, {sys.path[0]!r}); "
        code += "from tidelane.batch.commands import main; sys.exit(main(*sys.argv[1:]))"
        start = shlex.join([sys.executable, "-I", "-S", "-c", code])
        line = f'{FOLDER_VARIABLE}={shlex.quote(self._folder)} exec {start} "${{0##*/}}" "$@"'
        _write(program := os.path.join(self._folder, "command"), f"#!{shell}\n{line}\n")
        for name in COMMANDS:
            os.symlink(program, os.path.join(self._tools, name))
        _write(os.path.join(self._folder, "script"), self._plan.script)
        self._plan.env, self._plan.endpoints = self._env, endpoints
        self._plan.save(self._folder)
        self._prepared.set()

    def _end_if_requeued(self, script: subprocess.Popen[bytes]) -> None:
        self._requeued.wait()
        script.terminate()
        time.sleep(_KILL_AFTER_S)
        script.kill()

    def _warn(self) -> None:
        time.sleep(self._plan.signal_after_s)
        number = signal.Signals[f"SIG{self._plan.signal}"]
        self._signal(number, "script" if self._plan.signal_script else "steps")

    def _signal(self, number: int, to: str) -> None:
        """`to` is `steps`, `script`, or `all`, which takes in the script's children too."""
        self._script.put(script := self._script.get())  # It may not have started yet.
        if to == "script":
            script.send_signal(number)
            return
        if to == "all":
            with suppress(OSError):
                os.killpg(script.pid, number)
        self._tasks.signal(number)
        for other in self._others:
            other.tell(signal=number)


def main(folder: str) -> int:
    plan = BatchPlan(**json.loads(zlib.decompress(base64.b64decode(os.environ.pop(PLAN_VARIABLE)))))
    member, rank = BatchMember(plan, folder), int(os.environ["SLURM_NODEID"])
    return member.follow(rank) if rank else member.lead()


def _await_group(group: int) -> None:
    with suppress(OSError):
        while True:
            os.killpg(group, 0)
            time.sleep(0.02)


def _interpreter(script: str) -> list[str]:
    """As the kernel reads the first line. Without one it is a shell line, as any `run` is."""
    first = script.partition("\n")[0]
    return (first[2:].strip().split(None, 1) if first.startswith("#!") else []) or ["/bin/sh"]


def _echo(path: str, offset: int, ended: threading.Event) -> None:
    """Copy what is added to an output file to the job's log."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        file.seek(offset)
        while True:
            last = ended.wait(0.1)
            left = os.fstat(file.fileno()).st_size - file.tell()
            while left > 0 and (data := file.read(min(left, CHUNK_BYTES))):
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
                left -= len(data)
            if last:
                return


def _write(path: str, text: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o700), "w", encoding="utf-8") as file:
        file.write(text)


def _fail(message: str) -> int:
    print(f"sbatch: {message}.", file=sys.stderr, flush=True)
    return 1
