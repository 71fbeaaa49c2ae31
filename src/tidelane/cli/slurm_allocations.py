"""`salloc`, and `srun` outside a job.

Each submits a script that only holds its nodes, and then enters that job with `tidelane exec`. The
script ends when that session does, so a client that is killed leaves no job behind.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tidelane.batch import remote, srun_options
from tidelane.batch.entering import inside
from tidelane.batch.flags import BadFlag, flags, read_flags
from tidelane.cli.output import plain
from tidelane.cli.running_job import RunningJob
from tidelane.cli.terminal import run_inside
from tidelane.client.api import Client
from tidelane.formats.sbatch.job import read_job
from tidelane.formats.sbatch.options import OWN, SLURM
from tidelane.model.errors import TidelaneError
from tidelane.model.states import WorkloadState
from tidelane.model.views import WorkloadDetail

Given = list[tuple[str, str]]

_HOLD = b"""#!/bin/sh
cd "${0%/*}" && mkfifo session || exit
(sleep 60; : >session) &
exec 3<session
kill $!
read code <&3
exit "${code:-1}"
"""
_JOIN = 'until [ -p "$folder/session" ]; do sleep 0.02; done; exec 3>"$folder/session"\n'
_STEP = (
    'cd "$1" 2>/dev/null; export PATH="$folder/bin:$2"; shift 2; env "$@" 3>&-\n'
    "code=$?; echo $code 2>/dev/null >&3; exit $code"
)
_OWN = flags("immediate,I? help,h usage version,V quiet,Q")
_OF_ALLOCATION = {
    name: flag
    for name, flag in (SLURM | OWN).items()
    if name not in flags("array wrap parsable wait test-only dry-run json input output error hold")
}
_ONLY_OF_STEP = flags("output error open-mode chdir export gpu-bind distribution wait input")
_POLL_S = 0.1


def main(server: remote.Server, command: str, words: list[str]) -> int:
    table = _OF_ALLOCATION | (srun_options.OPTIONS if command == "srun" else {}) | _OWN
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        found, rest = read_flags(words, table)
        given = [(name, value) for name, value, _ in found]
        if "version" in dict(given):
            return remote.main(server, "squeue", ["--version"])
        if {"help", "usage"} & dict(given).keys():
            print(f"Usage: {command} [OPTIONS] COMMAND, on Tidelane. It takes sbatch's options.")
            return 0
        return (_srun if command == "srun" else _salloc)(server, given, rest)
    except (BadFlag, TidelaneError) as error:
        raise remote.Failure(plain(error)) from None
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _srun(server: remote.Server, given: Given, command: list[str]) -> int:
    if not command:
        raise remote.Failure("No command given to execute.")
    of_step = [(n, v) for n, v in given if n in srun_options.OPTIONS and n not in ("pty", "jobid")]
    pty = "pty" in dict(given)
    if id_ := dict(given).get("jobid") or os.environ.get("SLURM_JOB_ID"):
        if foreign := [n for n, _ in given if n not in srun_options.OPTIONS and n not in _OWN]:
            raise remote.Failure(f"--{foreign[0]} cannot change job {id_}. Remove it.")
        return _step(Client().describe(id_.replace("_", ".")), of_step, command, pty, "")
    of_job = [(n, v) for n, v in given if n in _OF_ALLOCATION and n not in _ONLY_OF_STEP]
    named = [("job-name", os.path.basename(command[0])), *of_job]
    with _allocation(server, "srun", named, dict(given)) as job:
        return _step(job, [pair for pair in of_step if pair not in of_job], command, pty, _JOIN)


def _step(job: WorkloadDetail, options: Given, command: list[str], pty: bool, first: str) -> int:
    """With a terminal there is one task, on the first node."""
    if job.spec and "slurm" not in job.spec:
        raise remote.Failure(f'{job.name} is not from sbatch or salloc. Use "tidelane exec".')
    inherited, _ = read_job("#!/bin/sh\ntrue\n", "srun").inherited(os.environ)
    path, had = inherited.pop("PATH", os.defpath), job.spec.get("env", {})
    changed = [f"{name}={value}" for name, value in inherited.items() if had.get(name) != value]
    program = command if pty else ["srun", *_words(options), "--", *command]
    line = inside(first + _STEP, os.getcwd(), path, *changed, *program)
    return run_inside(RunningJob.named(job.id, 0), line, pty)


def _salloc(server: remote.Server, given: Given, command: list[str]) -> int:
    """As in Slurm, its command runs on this machine."""
    named = [("job-name", os.path.basename(command[0]) if command else "interactive"), *given]
    with _allocation(server, "salloc", [p for p in named if p[0] not in _OWN], dict(given)) as job:
        enter = [sys.executable, "-m", "tidelane", "exec", "--no-tty", job.id, "--"]
        with subprocess.Popen(
            [*enter, *inside(f"{_JOIN}echo; read code && echo $code >&3")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as session:
            assert session.stdout
            if not session.stdout.readline():
                raise remote.Failure(f"cannot enter job {job.id}.")
            _say("salloc", dict(given), f"Granted job allocation {job.id}")
            code = _run_here(command or [os.environ.get("SHELL", "/bin/sh")], job)
            _say("salloc", dict(given), f"Relinquishing job allocation {job.id}")
            session.communicate(b"%d\n" % code)
    return code


def _run_here(command: list[str], job: WorkloadDetail) -> int:
    nodes = [member.node for member in job.allocations]
    values = {
        "JOB_ID JOBID": job.id,
        "JOB_NAME": job.spec["slurm"].get("job_name", job.name),
        "JOB_NODELIST NODELIST": ",".join(nodes),
        "JOB_NUM_NODES NNODES": len(nodes),
        "NTASKS NPROCS": job.spec["slurm"].get("tasks", len(nodes)),
    }
    env = {f"SLURM_{name}": str(value) for names, value in values.items() for name in names.split()}
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command.
    try:
        code = subprocess.call(command, env=os.environ | env)
    except OSError as error:
        raise remote.Failure(f"Unable to exec command {command[0]}: {error.strerror}") from None
    return code if code >= 0 else 128 - code


@contextmanager
def _allocation(
    server: remote.Server, command: str, options: Given, given: dict[str, str]
) -> Iterator[WorkloadDetail]:
    patience = given.get("immediate", "inf") or "1"
    if not (patience.isdecimal() or patience == "inf"):
        raise remote.Failure(f"--immediate: {patience[:40]!r} is not a count of seconds.")
    words = [*_words(options), "--parsable", "--no-requeue", "--output=/dev/null"]
    code, _, errors, output = server.run("sbatch", [w for w in words if w != "--quiet"], _HOLD)
    sys.stderr.write(errors.decode().replace("sbatch: ", f"{command}: "))
    if int(code):
        sys.exit(1)
    client, id_ = Client(), output.decode().strip()
    try:
        yield _started(client, id_, float(patience), command, given)
        with suppress(TimeoutError):
            client.wait(id_, timeout=10)
    finally:
        if not client.describe(id_).finished:
            client.cancel(id_)


def _started(
    client: Client, id_: str, patience_s: float, command: str, given: dict[str, str]
) -> WorkloadDetail:
    began_s, told = time.monotonic(), False
    while True:
        job, waited_s = client.describe(id_), time.monotonic() - began_s
        if job.finished:
            raise remote.Failure(f"Job allocation {id_} has been revoked: {plain(job.reason)}")
        if job.allocations and all(member.stage == "running" for member in job.allocations):
            return job
        if job.state is WorkloadState.PENDING:
            if waited_s >= patience_s:
                raise remote.Failure(f"Unable to allocate resources: {plain(job.reason)}")
            if not told:
                _say(command, given, f"job {id_} queued and waiting for resources")
                told = True
        time.sleep(min(_POLL_S + waited_s / 20, 2))


def _say(command: str, given: dict[str, str], text: str) -> None:
    if "quiet" not in given:
        print(f"{command}: {text}", file=sys.stderr, flush=True)


def _words(options: Sequence[tuple[str, str]]) -> list[str]:
    return [f"--{name}={value}" if value else f"--{name}" for name, value in options]
