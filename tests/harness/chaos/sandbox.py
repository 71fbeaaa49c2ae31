"""Starting runs in namespaces of their own, which the kernel clears however a run ends.

A sandbox has its own processes, mounts and network, with no route out. When its first process
ends, every other is killed, and that one is killed when its caller dies.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec

import tidelane
from harness.chaos.judge import Finding

REPORT, HOSTNAME = "report.json", "tidelane-chaos"
SOURCE = str(Path(tidelane.__file__).parents[1])
_SANDBOX = [
    *("setpriv", "--pdeathsig=KILL"),
    *("unshare", "--pid", "--mount-proc", "--net", "--ipc", "--uts", "--kill-child"),
    # The shell stays as the first process, to reap orphans.
    *("sh", "-c", f'hostname {HOSTNAME} && "$@"; exit $?', "sh"),
]


class Run(msgspec.Struct):
    folder: str
    database: str
    seed: int
    faults: int
    interval_s: float = 1.0
    source: str = SOURCE
    """The folder from which the daemons import Tidelane."""
    planted: bool = False


class Report(msgspec.Struct):
    injected: dict[str, int]
    work: dict[str, int]
    findings: list[Finding]


def play(runs):
    """The report of each run. They run side by side."""
    if os.geteuid():
        raise PermissionError("Fault injection makes namespaces and mounts. Run it as root.")
    path = os.pathsep.join((str(Path(__file__).parents[2]), SOURCE))
    env = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "PYTHONPATH": path}
    with ExitStack() as stack:
        sandboxes = []
        for run in runs:
            Path(run.folder).mkdir(parents=True)
            command = [*_SANDBOX, sys.executable, "-m", "harness.chaos", msgspec.json.encode(run)]
            sandboxes.append(stack.enter_context(subprocess.Popen(command, env=env)))
            stack.callback(sandboxes[-1].kill)
        for run, sandbox in zip(runs, sandboxes, strict=True):
            if sandbox.wait():
                raise RuntimeError(f"The run broke off. Its daemons' logs are in {run.folder}.")
    return [msgspec.json.decode(Path(run.folder, REPORT).read_bytes(), type=Report) for run in runs]
