"""Jobs with an `image`, through the command line that Podman and Docker share.

The shim runs the engine's client. Pauses and stops go to the processes below the container's
init, so that they cost what they cost for any process and never wait for the engine.
"""

import asyncio
import os
import re
import resource
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from subprocess import DEVNULL, PIPE

from tidelane.agent.accounts import UnixAccount
from tidelane.host.home import write_private
from tidelane.model.errors import TidelaneError
from tidelane.model.protocol import Launch
from tidelane.model.specs.container import Volume
from tidelane.model.units import parse_size

ENV_FILE = "container.env"
ENGINE_FAILED = 125
CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
RDMA_FOLDER = Path("/dev/infiniband")
FLAGS_VARIABLE = "TIDELANE_CONTAINER_FLAGS"
_FROM_THE_DISK = re.compile(r"(dir|oci|oci-archive|docker-archive|tarball|sif|ostree):")


def find_engine() -> str:
    given = os.environ.get("TIDELANE_CONTAINERS")
    for name in [given] if given else ["podman", "docker"]:
        if path := shutil.which(name):
            return path
    raise TidelaneError("it has an image, and its node has neither Podman nor Docker. Install one")


def run_command(
    engine: str,
    folder: Path,
    launch: Launch,
    env: Mapping[str, str],
    *,
    account: UnixAccount | None,
    own_folders: list[str],
    workdir: str | None,
    memory_mib: int,
    checkpoint_dir: str | None = None,
) -> list[str]:
    image, podman = str(launch.spec.image), "podman" in os.path.basename(engine)
    if account and _FROM_THE_DISK.match(image):
        raise TidelaneError("only root may take an image from the node's disk. Name a registry")
    env, flags = dict(env), [f"--name={name_of(folder)}", "--init", "--network=host"]
    flags += _devices(env, podman) + _rdma_devices()
    # SELinux would deny it the GPUs and every mount, and relabelling would change users' folders.
    flags.append("--security-opt=label=disable")
    flags.append(f"--env-file={_write_env(folder, env)}")
    if account:
        flags += [f"--user={account.uid}:{account.gid}", "--cap-drop=ALL"]
        flags += ["--security-opt=no-new-privileges", *(f"--group-add={g}" for g in account.groups)]
    elif os.geteuid():
        flags.append("--userns=keep-id" if podman else f"--user={os.getuid()}:{os.getgid()}")
    if launch.cpu_milli:
        flags.append(f"--cpus={max(launch.cpu_milli, 10) / 1000}")
    if memory_mib:
        flags.append(f"--memory={memory_mib}m")
    flags.append(f"--shm-size={_shared_memory_mib(launch, memory_mib)}m")
    # RDMA locks memory. Podman hands the agent's limit on, and a flag would drop its defaults.
    if not podman and resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY:
        flags.append("--ulimit=memlock=-1")
    volumes = [Volume.parse(text) for text in launch.spec.volumes]
    flags += (f"--volume={path}:{path}" for path in own_folders)
    if workdir:
        flags.append(f"--workdir={workdir}")
        mounted = ("/", *own_folders, *(volume.target for volume in volumes))
        if os.path.isdir(workdir) and workdir not in mounted:
            volumes.append(Volume.parse(f"{workdir}:{workdir}"))
    if checkpoint_dir and not re.search("[:,]", checkpoint_dir):
        volumes.append(Volume(checkpoint_dir, checkpoint_dir))
    flags += (_mount(volume, launch.owner, account) for volume in volumes)
    if launch.command:
        flags.append(f"--entrypoint={launch.command[0]}")
    return [engine, "run", *flags, *_admins_flags(), image, *launch.command[1:]]


def shares_workdir(launch: Launch, workdir: str | None) -> bool:
    """Whether what it writes in its workdir appears in the node's folder of that path."""
    hidden = (v.target for v in map(Volume.parse, launch.spec.volumes) if v.source != v.target)
    return os.path.isdir(workdir or "") and workdir not in ("/", *hidden)


def remove_command(engine: str, folder: Path) -> list[str]:
    at_once = ["--time=0"] if "podman" in os.path.basename(engine) else []
    return [engine, "rm", "--force", "--volumes", *at_once, name_of(folder)]


def name_of(folder: Path) -> str:
    return f"tidelane-{folder.name}"


async def init_pid(engine: str, folder: Path) -> int:
    """Waits for as long as the image takes to come."""
    pause_s = 0.05
    while True:
        await asyncio.sleep(pause_s := min(pause_s * 1.5, 1.0))
        asking = await asyncio.create_subprocess_exec(
            *(engine, "container", "inspect", "--format={{.State.Pid}}", name_of(folder)),
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=DEVNULL,
        )
        answer = (await asking.communicate())[0].strip()
        if answer.isdigit() and int(answer):
            (folder / ENV_FILE).unlink(missing_ok=True)
            return int(answer)


def _shared_memory_mib(launch: Launch, memory_mib: int) -> int:
    """An engine's 64 MB is too little for loaders and NCCL. Only what is used takes memory."""
    if asked := launch.spec.shared_memory:
        return parse_size(asked)
    return memory_mib or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 >> 20


def _devices(env: dict[str, str], podman: bool) -> list[str]:
    if "TIDELANE_EMULATED" in env:
        return []
    if env.get("ROCR_VISIBLE_DEVICES"):
        return ["--device=/dev/kfd", "--device=/dev/dri"]
    if not (ids := env.get("CUDA_VISIBLE_DEVICES")):
        # CUDA's images ask for every GPU by this variable.
        env["NVIDIA_VISIBLE_DEVICES"] = "void"
        return []
    # The container has only these devices, and counts them from 0.
    env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(len(ids.split(",")))))
    if podman:
        if not any(b"nvidia.com/gpu" in spec.read_bytes() for spec in _cdi_specs()):
            raise TidelaneError(
                "Podman on its node has no CDI file for NVIDIA's GPUs. As root there, run "
                '"nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"'
            )
        return [f"--device=nvidia.com/gpu={id_}" for id_ in ids.split(",")]
    return [f'--gpus="device={ids}"']


def _rdma_devices() -> list[str]:
    """What NCCL and libfabric open, without the devices that manage the fabric."""
    paths = (path for name in ("rdma_cm", "uverbs*") for path in RDMA_FOLDER.glob(name))
    return [f"--device={path}" for path in sorted(paths)]


def _admins_flags() -> list[str]:
    try:
        return shlex.split(os.environ.get(FLAGS_VARIABLE, ""))
    except ValueError:
        raise TidelaneError(f"{FLAGS_VARIABLE} on its node has an open quote. Close it") from None


def _cdi_specs() -> list[Path]:
    files = (path for folder in CDI_FOLDERS for path in Path(folder).glob("*"))
    return [path for path in files if path.is_file() and os.access(path, os.R_OK)]


def _write_env(folder: Path, env: Mapping[str, str]) -> Path:
    """In a file, since arguments show in `ps` and the engine itself must not obey LD_PRELOAD."""
    for name, value in env.items():
        if re.search(r"[\r\n]", value) or not re.fullmatch(r"[\w.-]+", name):
            raise TidelaneError(
                f"the variable {name!r} has several lines or an odd name, and cannot be passed "
                "to a container. Encode it, or put it in a file"
            )
    write_private(path := folder / ENV_FILE, "".join(f"{k}={v}\n" for k, v in env.items()).encode())
    return path


def _mount(volume: Volume, owner: str, account: UnixAccount | None) -> str:
    source = volume.source
    if not volume.on_host:
        source = f"tidelane-{owner.encode().hex()}-{source}"
    elif not os.path.exists(source := os.path.realpath(source)):
        raise TidelaneError(f"its node has no {volume.source} to mount")
    elif account and not account.may_reach(Path(source)):
        raise TidelaneError(f"{account.name} may not reach {volume.source} on its node")
    return f"--volume={source}:{volume.target}{':ro' if volume.read_only else ''}"
