"""The agent on a node that Slurm or Mesos lends, under a parent that outlives all work.

Jobs are made to outlive their agent, and without cgroups Slurm finds only the descendants of a
job's tasks. So the parent adopts every orphan, restarts an agent that crashes, and ends what is
left before the node goes back.
"""

import asyncio
import ctypes
import logging
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from tidelane.agent.main import AgentOptions, serve
from tidelane.agent.process_tree import signal_descendants, signal_one
from tidelane.agent.processes import Processes
from tidelane.host.daemon import race, run_daemon
from tidelane.model.errors import TidelaneError
from tidelane.model.units import SECOND
from tidelane.pools.pilot_runtime import PilotRuntime

log = logging.getLogger("tidelane.pilot")

MAX_CRASHES = 5
LAST_LOGS_S = 0.5
_REFUSED = 2
_PR_SET_CHILD_SUBREAPER = 36


def supervise(options: AgentOptions, alone_ns: int, granted: Sequence[str] = ()) -> int:
    """Returns the pilot's exit code. It leaves after `alone_ns` with no work and no server."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="tidelane-", ignore_cleanup_errors=True) as home:
        os.environ["TIDELANE_HOME"] = home
        try:
            for _ in range(MAX_CRASHES):
                if (agent := os.fork()) == 0:
                    os._exit(_be_agent(options, alone_ns, granted))
                signal.signal(signal.SIGTERM, lambda *_, pid=agent: signal_one(pid, signal.SIGTERM))
                while (reaped := os.wait())[0] != agent:
                    pass
                code = os.waitstatus_to_exitcode(reaped[1])
                if code in (0, _REFUSED, -signal.SIGTERM):
                    return max(code, 0)
            return 1
        finally:
            with suppress(ChildProcessError):
                while True:
                    signal_descendants(os.getpid(), signal.SIGKILL)
                    os.wait()


def _be_agent(options: AgentOptions, alone_ns: int, granted: Sequence[str]) -> int:
    async def work() -> None:
        assert options.ticket
        runtime = PilotRuntime(Processes(), granted if options.emulate_gpus else ())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, runtime.recall)
        # Not through the loop, which might deliver a job's end first.
        signal.signal(signal.SIGCONT, lambda *_: runtime.expect_cancel())
        alone = _until_server_is_lost(runtime, options.ticket.url, alone_ns / SECOND)
        await race(serve(options, runtime), _until_vacated(runtime), alone)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        run_daemon(work())
    except TidelaneError as error:
        log.error("%s", error)
        return _REFUSED
    except BaseException:
        log.exception("the agent crashed")
        return 1
    return 0


async def _until_vacated(runtime: PilotRuntime) -> None:
    await runtime.recalled.wait()
    while runtime.running:
        await asyncio.sleep(0.05)
    await asyncio.sleep(LAST_LOGS_S)


async def _until_server_is_lost(runtime: PilotRuntime, url: str, alone_s: float) -> None:
    """A server that is gone for good cannot cancel its pilots."""
    server, needed_s = urlsplit(url), time.monotonic()
    port = server.port or (443 if server.scheme == "https" else 80)
    while time.monotonic() - needed_s < alone_s:
        await asyncio.sleep(alone_s / 10)
        with suppress(OSError):
            if not runtime.running:
                async with asyncio.timeout(10):
                    (await asyncio.open_connection(server.hostname, port))[1].close()
            needed_s = time.monotonic()
    log.warning("leaving, since there is no work and %s cannot be reached", url)
