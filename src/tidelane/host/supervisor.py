"""A server, a gateway and an agent as three processes, so that none can hold up another."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TextIO

from tidelane.host.home import LOCAL, Access, Clusters, saved_access

_PR_SET_PDEATHSIG = 1
_STOP_WITHIN_S = 10
_RESTART_AFTER_S = 0.5
_MAX_DELAY_S = 16


class Supervisor:
    def __init__(
        self,
        server: Sequence[str],
        gateway: Sequence[str],
        agent: Sequence[str],
        server_env: Mapping[str, str] | None = None,
        output: TextIO | None = None,
    ) -> None:
        self._flags = {"server": list(server), "gateway": list(gateway), "agent": list(agent)}
        self._server_env, self._output = server_env or {}, output
        self.processes: dict[str, subprocess.Popen[str]] = {}
        self._delays_s: dict[str, float] = {}
        """For those that failed to start last time. A full disk may pass, so none is given up."""

    def start(self) -> int:
        """Returns 0 when all three are ready, or the exit code of one that failed."""
        for group in (["server"], ["gateway", "agent"]):
            for role in group:
                self._spawn(role)
            for role in group:
                if not self._ready(role):
                    return self.processes[role].wait() or 1
        return 0

    def stop(self) -> None:
        for process in reversed(self.processes.values()):
            process.terminate()
            try:
                process.communicate(timeout=_STOP_WITHIN_S)
            except subprocess.TimeoutExpired:
                process.kill()

    @property
    def access(self) -> Access:
        access = saved_access()
        assert access
        return access

    def run_in_foreground(self) -> int:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            if (chosen := Clusters.load().chosen) != LOCAL:
                advice = f'Run "tidelane use {LOCAL}" for this one'
                print(f"warning: your commands go to {chosen}. {advice}.", file=sys.stderr)
            if code := self.start():
                return code
            print('In another terminal, try "tidelane run --gpu 1 -- env".', flush=True)
            while True:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
                self._revive()
        except KeyboardInterrupt:
            print('\nStopping. Running work goes on, and the next "tidelane up" takes it over.')
            return 0
        finally:
            self.stop()

    def _revive(self) -> None:
        for role, process in list(self.processes.items()):
            if process.poll() is not None:
                code, delay_s = process.returncode, self._delays_s.pop(role, _RESTART_AFTER_S)
                print(
                    f"The {role} ended with code {code}; restarting it in {delay_s:g}s.", flush=True
                )
                time.sleep(delay_s)
                self._spawn(role)
                if not self._ready(role):
                    self._delays_s[role] = min(2 * delay_s, _MAX_DELAY_S)

    def _spawn(self, role: str) -> None:
        # The other two find this server through the state folder, whatever the shell points at.
        env = {k: v for k, v in os.environ.items() if k not in ("TIDELANE_URL", "TIDELANE_TOKEN")}
        self.processes[role] = subprocess.Popen(
            [sys.executable, "-P", "-m", "tidelane", role, *self._flags[role]],
            env={**env, **self._server_env} if role == "server" else env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._output,
            text=True,
            process_group=0,  # Ctrl-C reaches only the parent, which stops them in order.
            preexec_fn=_die_with_parent,
        )

    def _ready(self, role: str) -> bool:
        """Each prints one line when it is ready, and nothing else, on its standard output."""
        stdout = self.processes[role].stdout
        line = stdout.readline() if stdout else ""
        print(line, end="", file=self._output, flush=True)
        if "--port=0" in self._flags[role] and (port := line.strip().rpartition(":")[2]).isdigit():
            self._flags[role].append(f"--port={port}")  # So that it comes back where it was.
        return bool(line)


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
