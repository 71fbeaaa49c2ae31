"""An allocation as its agent needs it: a command, an environment and a goal."""

import shlex
import zlib

import msgspec

from tidelane.core.queries import ClusterState, declared_pool, grace_ns, grant_mib
from tidelane.model.hosting import own_port
from tidelane.model.protocol import Launch, LaunchSpec, Serving
from tidelane.model.records import Allocation, Workload
from tidelane.model.shape import Sharing
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.model.units import SECOND

# Below the ports that Linux hands out by itself, and below Kubernetes's node ports.
_RENDEZVOUS_PORTS = range(20_000, 30_000)


def launch_of(state: ClusterState, allocation: Allocation) -> Launch:
    workload = state.workloads[allocation.workload]
    spec, shape = workload.spec, allocation.shape
    devices = state.nodes[allocation.node].hardware.devices
    service = workload.service if workload.is_service else None
    serving = Serving(service.health, service.drain_timeout, own_port(spec)) if service else None
    pool = declared_pool(state, state.nodes[allocation.node].pool)
    # There, a folder with the workdir's path, such as /home/ubuntu, holds other files.
    must_upload = spec.snapshot and pool and not pool.shared_files
    written = spec.written() | ({"upload": True} if must_upload else {})
    return Launch(
        workload=workload.id,
        name=workload.name,
        owner=workload.owner,
        command=_command(spec),
        env=_environment(state, workload, allocation) | spec.env | workload.sweep_values,
        workdir=spec.workdir,
        devices=tuple(i for i in allocation.devices if not devices[i].passthrough),
        grace_ns=grace_ns(state, workload),
        gpu_memory_mib=min(
            (grant_mib(shape, devices[i].memory_mib) for i in allocation.devices), default=0
        ),
        cpu_milli=shape.cpu_milli,
        memory_mib=shape.memory_mib,
        yields=shape.sharing is Sharing.YIELDS,
        serving=None if allocation.member else serving,
        leader=serving if allocation.member else None,
        spec=msgspec.convert(written, LaunchSpec),
        checkpoint_name="" if service else _checkpoint_name(workload),
    )


def _checkpoint_name(job: Workload) -> str:
    """With the time, since another cluster that shares the files may give out the same id."""
    return f"{job.id}-{job.submitted_ns // SECOND}"


def _command(spec: WorkloadSpec) -> tuple[str, ...]:
    if spec.setup is None or spec.run is None:
        return ("/bin/sh", "-c", spec.run) if isinstance(spec.run, str) else spec.run or ()
    line = spec.run if isinstance(spec.run, str) else f"exec {shlex.join(spec.run)}"
    return ("/bin/sh", "-c", f"set -e\n{spec.setup}\n[ $? = 0 ]\nset +e\n{line}")


def _environment(state: ClusterState, workload: Workload, allocation: Allocation) -> dict[str, str]:
    env = {
        "TIDELANE_JOB": workload.id,
        "TIDELANE_JOB_NAME": workload.name,
        "TIDELANE_NODE": allocation.node,
        "TIDELANE_RESTART_COUNT": str(workload.attempt),
    }
    if workload.is_service:
        env["TIDELANE_REPLICA"] = str(allocation.rank)
    elif workload.array_index is not None:
        env["TIDELANE_ARRAY_INDEX"] = str(workload.array_index)
    if not workload.is_service or allocation.size > 1:
        env |= _rendezvous(state, workload, allocation)
    return env


def _rendezvous(state: ClusterState, workload: Workload, allocation: Allocation) -> dict[str, str]:
    """The variables by which the members of a gang find each other."""
    members, span, env = state.gang(allocation), workload.spec.nodes, {}
    node_rank = allocation.member if workload.is_service else allocation.rank
    replica = allocation.rank if workload.is_service else 0
    address = state.nodes[members[0].node].contact.address
    draw = zlib.crc32(f"{workload.id}-{workload.attempt}".encode())
    port = str(_RENDEZVOUS_PORTS[(draw + replica) % len(_RENDEZVOUS_PORTS)])
    rendezvous = {
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "NODE_RANK": str(node_rank),
        "NNODES": str(allocation.size),
    }
    # torchrun takes the default of each of its flags from a variable that starts with PET_.
    torchrun = {**rendezvous, "NPROC_PER_NODE": str(len(allocation.devices) or 1)}
    if span.min < span.max:
        torchrun |= {
            "NNODES": f"{span.min}:{span.max}",
            "RDZV_BACKEND": "c10d",
            "RDZV_ENDPOINT": f"{address}:{port}",
            "RDZV_ID": workload.id,
            "RDZV_CONF": f"is_host={int(allocation.rank == 0)},last_call_timeout=5",
            "MAX_RESTARTS": "100",
            "LOCAL_ADDR": state.nodes[allocation.node].contact.address,
        }
        # In a store that outlives a resize, new workers find the addresses of dead ones.
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    # Or torchrun kills ranks that are still saving after 30 s.
    env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(max(workload.spec.grace // SECOND, 30))
    env["TIDELANE_NODES"] = ",".join(member.node for member in members)
    return env | rendezvous | {f"PET_{name}": value for name, value in torchrun.items()}
