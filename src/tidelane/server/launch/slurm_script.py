"""The launch of a Slurm script: Slurm's variables, and the runner that stands in for Slurm."""

import base64
import functools
import hmac
import io
import marshal
import shlex
import zipfile
import zlib
from collections.abc import Callable, Sequence
from importlib import resources
from importlib.resources.abc import Traversable
from importlib.util import MAGIC_NUMBER

from msgspec.structs import replace

from tidelane.batch.entering import FOLDER_PREFIX
from tidelane.batch.plan import PLAN_VARIABLE, BatchPlan, compressed, spread
from tidelane.core.queries import ClusterState
from tidelane.model.protocol import Launch
from tidelane.model.records import Allocation, Workload
from tidelane.model.specs.batch import REQUEUE_EXIT_CODE
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.workloads import JobSpec
from tidelane.model.units import SECOND
from tidelane.policy.slurm_names import QueueMap
from tidelane.server.auth.job_tokens import job_token
from tidelane.server.auth.tickets import server_certificates

# Below the ports of MASTER_PORT and those that Linux hands out by itself.
_JOIN_PORTS = range(12_000, 20_000)
_RUNNER_VARIABLE = "TIDELANE_BATCH_RUNNER"
_COMPILED = ("link.py", "member.py", "plan.py", "streams.py", "tasks.py")
"""Every job imports these. A variable has no room for the bytecode of all."""
_UNPACK = f"""\
import binascii, gc, os, sys
gc.set_threshold(50_000)
places = (os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp")
place = next((p for p in places if os.path.isdir(p) and os.access(p, os.W_OK)), ".")
name = {FOLDER_PREFIX!r}.format_map(os.environ) + os.urandom(8).hex()
os.mkdir(folder := os.path.abspath(os.path.join(place, name)), 0o700)
try:
    sys.path.insert(0, folder + "/runner.zip")
    with open(sys.path[0], "wb") as file:
        file.write(binascii.a2b_base64(os.environ.pop("{_RUNNER_VARIABLE}")))
    from tidelane.batch.member import main
    code = main(folder)
finally:
    try:
        for parent, _, names in os.walk(folder, topdown=False):
            for name in names:
                os.unlink(os.path.join(parent, name))
            os.rmdir(parent)
    except OSError:
        pass
os._exit(code)  # All is flushed, and Python's own tidying would keep the GPUs for longer.
"""


def with_slurm_runner(
    secret: bytes,
    servers: Callable[[], Sequence[str]],
    state: ClusterState,
    allocation: Allocation,
    launch: Launch,
) -> Launch:
    workload = state.workloads[allocation.workload]
    job = workload.spec
    if not (isinstance(job, JobSpec) and job.slurm and job.run):
        return launch
    slurm, env = job.slurm, dict(launch.env)
    nodes = [member.node for member in state.members(workload.id)]
    tasks = spread(max(slurm.tasks or 0, len(nodes)), len(nodes), slurm.tasks_per_node)
    key = hmac.digest(secret, f"{workload.id}/{workload.attempt}".encode(), "sha256")
    warning = slurm.signal
    plan = BatchPlan(
        script=job.run if isinstance(job.run, str) else f"exec {shlex.join(job.run)}",
        arguments=list(slurm.arguments),
        path=env.pop("PATH", ""),
        nodes=nodes,
        tasks=tasks,
        gpus=len(allocation.devices),
        image=job.image or "",
        volumes=list(job.volumes),
        gpus_per_task=slurm.gpus_per_task,
        bind_gpus=slurm.bind_gpus,
        input=slurm.input or "",
        output=slurm.output or ("slurm-%A_%a.out" if workload.array else "slurm-%j.out"),
        error=slurm.error or "",
        append=slurm.open_mode == "append" if slurm.open_mode else workload.attempt > 0,
        requeue=slurm.requeue,
        requeue_code=REQUEUE_EXIT_CODE,
        signal=warning.name if warning else "",
        # At least a second, so that the script has set its trap.
        signal_after_s=max(((job.max_duration or 0) - warning.before) / SECOND, 1)
        if warning and job.max_duration
        else 0,
        signal_script=bool(warning and warning.to == "script"),
        key=key.hex(),
        servers=list(servers()),
        token=job_token(secret, workload),
        certificates=server_certificates(),
        port=_JOIN_PORTS[zlib.crc32(key) % len(_JOIN_PORTS)],
        endpoints=[],
        # Exported functions, such as `module`, would not get past the `sh` that starts the runner.
        env={name: env.pop(name) for name in launch.env if name.startswith("BASH_FUNC_")},
    )
    env = {"SLURM_SUBMIT_DIR": launch.workdir or ""} | env
    env |= _variables(workload, allocation, nodes, tasks)
    shown = QueueMap(state.declared(QueueSpec)).shown_for(job)
    env |= {f"SLURM_JOB_{kind.upper()}": name for kind, name in shown._asdict().items()}
    env[PLAN_VARIABLE] = base64.b64encode(zlib.compress(plan.dumps().encode())).decode()
    env[_RUNNER_VARIABLE] = _runner()
    line = '[ -x "$TIDELANE_PYTHON" ] || TIDELANE_PYTHON=python3\n'
    line += f'exec "$TIDELANE_PYTHON" -I -S -c {shlex.quote(_UNPACK)}'
    if job.setup:
        line = f"set -e\n{job.setup}\n[ $? = 0 ]\n{line}"
    return replace(launch, command=("/bin/sh", "-c", line), env=env)


def _variables(
    workload: Workload, allocation: Allocation, nodes: Sequence[str], tasks: list[int]
) -> dict[str, str]:
    job, slurm, gpus = workload.job, workload.job.slurm, len(allocation.devices)
    assert slurm
    cpus = -(-job.cpu // 1000) or max(tasks)
    values: dict[str, object] = {
        "JOB_ID JOBID": job_number(workload),
        "JOB_NAME": slurm.job_name or job.name,
        "JOB_USER": workload.owner,
        "CLUSTER_NAME": "tidelane",
        "JOB_NODELIST NODELIST": ",".join(nodes),
        "JOB_NUM_NODES NNODES": len(nodes),
        "NODEID": allocation.rank,
        "PROCID LOCALID": 0,
        "NTASKS NPROCS": sum(tasks),
        "TASKS_PER_NODE": compressed(tasks),
        "CPUS_ON_NODE": cpus,
        "JOB_CPUS_PER_NODE": compressed([cpus] * len(nodes)),
    }
    unless_zero: dict[str, object] = {
        "NTASKS_PER_NODE": slurm.tasks_per_node,
        "CPUS_PER_TASK": slurm.cpus_per_task,
        "GPUS_PER_TASK": slurm.gpus_per_task,
        "GPUS_ON_NODE GPUS_PER_NODE": gpus,
        "GPUS": gpus * len(nodes),
        "JOB_GPUS": ",".join(map(str, allocation.devices)),
        "MEM_PER_NODE": job.memory,
        "RESTART_COUNT": workload.attempt,
    }
    values |= {names: value for names, value in unless_zero.items() if value}
    if workload.array:
        indexes = job.array_indexes()
        values |= {
            "ARRAY_JOB_ID": workload.array,
            "ARRAY_TASK_ID": workload.array_index,
            "ARRAY_TASK_COUNT": len(indexes),
            "ARRAY_TASK_MIN": indexes[0],
            "ARRAY_TASK_MAX": indexes[-1],
            "ARRAY_TASK_STEP": indexes[1] - indexes[0] if len(indexes) > 1 else 1,
        }
    env = {f"SLURM_{name}": str(value) for names, value in values.items() for name in names.split()}
    return env | {"SLURMD_NODENAME": allocation.node}


def job_number(workload: Workload) -> str:
    """Scripts do arithmetic on their id, so each job of an array gets a number of its own."""
    if workload.array.isdecimal():
        return str(int(workload.array) + (workload.array_index or 0))
    return workload.id


@functools.cache
def _runner() -> str:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("tidelane/__init__.py", "")
        for file in resources.files("tidelane.batch").iterdir():
            if file.name.endswith(".py"):
                archive.writestr(f"tidelane/batch/{file.name}", file.read_bytes())
            if file.name in _COMPILED:
                archive.writestr(f"tidelane/batch/{file.name}c", _bytecode(file))
    return base64.b64encode(packed.getvalue()).decode()


def _bytecode(source: Traversable) -> bytes:
    """An unchecked `.pyc`. Another version of Python passes over it and reads the source."""
    code = compile(source.read_bytes(), source.name, "exec", dont_inherit=True, optimize=2)
    return MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8) + marshal.dumps(code)
