"""What a pilot runs on each of its nodes: the agent, under a parent that outlives all work.

Jobs are made to outlive their agent, and without cgroups Slurm finds only the descendants of a
job's tasks. So the parent adopts every orphan, restarts an agent that crashes, and ends what is
left before the node goes back.
"""

import asyncio
import ctypes
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec

from tidelane.agent.main import AgentOptions, serve
from tidelane.agent.process_tree import signal_descendants, signal_one
from tidelane.agent.processes import Processes
from tidelane.agent.registration import address_toward
from tidelane.formats.slurm_topology import parse_topology
from tidelane.formats.slurm_units import parse_time
from tidelane.host.daemon import race, run_daemon
from tidelane.host.listening import Listening
from tidelane.model.errors import TidelaneError
from tidelane.model.tickets import Ticket
from tidelane.model.units import NEVER, SECOND
from tidelane.pools.slurm.pilot_config import PilotConfig
from tidelane.pools.slurm.pilot_runtime import PilotRuntime

log = logging.getLogger("tidelane.pilot")

MAX_CRASHES = 5
LAST_LOGS_S = 0.5
_REFUSED = 2
_PR_SET_CHILD_SUBREAPER = 36
# Lightning, DeepSpeed and MPI would take the pilot's variables for their own job's.
_PILOT_VARIABLES = re.compile(r"(SLURMD?|SRUN|SBATCH|PMIX?)_.*|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK")


def main() -> int:
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=PilotConfig)
    granted = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    options = _agent_options(config, granted)
    for name in [name for name in os.environ if _PILOT_VARIABLES.fullmatch(name)]:
        del os.environ[name]
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="tidelane-", ignore_cleanup_errors=True) as home:
        os.environ["TIDELANE_HOME"] = home
        try:
            for _ in range(MAX_CRASHES):
                if (agent := os.fork()) == 0:
                    os._exit(_be_agent(options, config, granted))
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


def _agent_options(config: PilotConfig, granted: list[str]) -> AgentOptions:
    ticket = Ticket.parse(config.tickets[int(os.environ["SLURM_NODEID"])])
    asked, node, job = config.hardware, os.environ["SLURMD_NODENAME"], os.environ["SLURM_JOB_ID"]
    labels = {"slurm-node": node, "slurm-job": job}
    with suppress(TidelaneError):
        named = filter(None, [config.topology_name])
        topology = config.topology or _ask_slurm("scontrol", "show", "topology", *named)
        labels |= parse_topology(topology, "topology").get(node, {})
    left = [config.limit_ns]
    with suppress(ValueError):  # It reads UNLIMITED, or the controller is away.
        left.append(parse_time(_ask_slurm("squeue", "--noheader", f"--job={job}", "--format=%L")))
    if asked.devices and not granted:
        raise TidelaneError("Slurm set no CUDA_VISIBLE_DEVICES, so its grant of GPUs is unknown.")
    card = asked.devices[0] if asked.devices and config.emulate_gpus else None
    return AgentOptions(
        name=ticket.node,
        listening=Listening(host=address_toward(ticket.url)),
        emulate_gpus=f"{card.model}:{len(granted)}@{card.memory_mib}MiB" if card else None,
        without_gpus=not asked.devices,
        cpu_milli=asked.cpu_milli,
        memory_mib=asked.memory_mib,
        labels=tuple(sorted(labels.items())),
        pool=ticket.pool,
        expires_ns=min((time.time_ns() + ns for ns in left if ns is not None), default=NEVER),
        ticket=ticket,
    )


def _ask_slurm(*command: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip()
    return ""


def _be_agent(options: AgentOptions, config: PilotConfig, granted: list[str]) -> int:
    async def work() -> None:
        assert options.ticket
        runtime = PilotRuntime(Processes(), granted if options.emulate_gpus else ())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, runtime.recall)
        # Not through the loop, which might deliver a job's end first.
        signal.signal(signal.SIGCONT, lambda *_: runtime.expect_cancel())
        alone = _until_server_is_lost(runtime, options.ticket.url, config.alone_ns / SECOND)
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


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TidelaneError as error:
        sys.exit(f"tidelane: {error}")
