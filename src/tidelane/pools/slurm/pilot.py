"""What a pilot runs on each of its nodes in Slurm."""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress

import msgspec

from tidelane.agent.main import AgentOptions
from tidelane.agent.registration import address_toward
from tidelane.formats.slurm_topology import parse_topology
from tidelane.formats.slurm_units import parse_time
from tidelane.host.listening import Listening
from tidelane.model.errors import TidelaneError
from tidelane.model.tickets import Ticket
from tidelane.model.units import NEVER
from tidelane.pools.pilot import supervise
from tidelane.pools.slurm.pilot_config import PilotConfig

# Lightning, DeepSpeed and MPI would take the pilot's variables for their own job's.
_PILOT_VARIABLES = re.compile(r"(SLURMD?|SRUN|SBATCH|PMIX?)_.*|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK")


def main() -> int:
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=PilotConfig)
    granted = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    options = _agent_options(config, granted)
    for name in [name for name in os.environ if _PILOT_VARIABLES.fullmatch(name)]:
        del os.environ[name]
    return supervise(options, config.alone_ns, granted)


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


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TidelaneError as error:
        sys.exit(f"tidelane: {error}")
