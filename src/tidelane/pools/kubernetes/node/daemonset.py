"""The two containers of the DaemonSet: the agent, and the guard that outlasts it."""

import fcntl
import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import IO

from tidelane.agent.main import AgentOptions, serve
from tidelane.host.certificates import fingerprint, issue
from tidelane.host.daemon import race
from tidelane.host.home import home, write_private
from tidelane.host.listening import Listening
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.kubeconfig import load_rest_config
from tidelane.pools.kubernetes.node.processes import signal_all
from tidelane.pools.kubernetes.node.runtime import NodeConfig, PodRuntime, read_task_state

GUARD_POLL_S = 0.2


def with_own_certificate(listening: Listening) -> Listening:
    """No authority can name a pod's address ahead of time. The agent's link to the server is
    trusted, so callers learn the certificate's fingerprint that way.
    """
    if not (path := home() / "agent.pem").exists():
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(path, b"".join(issue(["tidelane-agent"])))
    return replace(listening, tls_cert=path, tls_key=path, pin=fingerprint(path.read_bytes()))


async def serve_pods(options: AgentOptions, config: NodeConfig) -> None:
    api = Api(load_rest_config())
    try:
        with _reflex_lock() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            pods = PodRuntime(api, config)
            await race(
                pods.informer.follow(), serve(replace(options, runs_pods=True, cache_mib=0), pods)
            )
    finally:
        await api.close()


def guard() -> None:
    """Let every pod go on whenever no agent is alive.

    A plain process has its shim for this. Whatever an agent in a container starts dies with it,
    so the guard is a container of its own.
    """
    with _reflex_lock() as lock:
        print("Guard ready", flush=True)
        while True:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for folder in home().glob("agents/*/tasks/*"):
                if saved := read_task_state(folder):
                    signal_all(saved.cgroups.values(), signal.SIGCONT)
            fcntl.flock(lock, fcntl.LOCK_UN)
            time.sleep(GUARD_POLL_S)


def _reflex_lock() -> IO[bytes]:
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    return Path(home(), "reflex.lock").open("ab")
