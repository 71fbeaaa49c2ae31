"""A launch as its shim needs it: where, as whom, within what limits, and in what container."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tidelane.agent import cgroups, checkpoints, containers, results, scratch
from tidelane.agent.accounts import UnixAccount, account_of
from tidelane.client.transport import Transport
from tidelane.formats.workdir_archive import unpack
from tidelane.host.home import daemon_access
from tidelane.model.errors import TidelaneError
from tidelane.model.protocol import Launch
from tidelane.model.units import SECOND

_FOR_EVERYONE = ("PATH", "LANG", "TZ", "LD_LIBRARY_PATH", "TIDELANE_PYTHON")
"""The rest of a root agent's environment may hold root's secrets."""


async def command_for(
    folder: Path, launch: Launch, given: Mapping[str, str], base_env: Mapping[str, str]
) -> dict[str, Any]:
    account, own = account_of(launch.owner), Path(scratch.path_of(str(folder)))
    control = str(folder / scratch.CONTROL)
    outside = os.path.realpath(control) if account else control
    env = {name: value.replace(control, outside) for name, value in given.items()}
    home, folders = str(Path.home()), [outside] if os.path.isdir(outside) else []
    if account:
        own.mkdir(exist_ok=True)
        if account.home is None or launch.spec.image:
            (own / "home").mkdir(mode=0o700, exist_ok=True)
            os.chown(own / "home", account.uid, account.gid)
            folders.append(home := str(own / "home"))
        else:
            home = account.home
        env = {"HOME": home, "USER": account.name, "LOGNAME": account.name, **env}
    workdir = launch.workdir
    user = _user_of(account)
    if launch.spec.snapshot and (launch.spec.upload or not os.path.isdir(workdir or "")):
        folders.append(workdir := await asyncio.to_thread(_fetch, folder, own, launch, account))
    # What it offloads to host memory is booked apart, but counts against its limit.
    offloaded_mib = launch.gpu_memory_mib * len(launch.devices)
    memory_mib = launch.memory_mib and launch.memory_mib + offloaded_mib * _offloads(launch)
    command: dict[str, Any] = {"grace_s": launch.grace_ns / SECOND}
    kept = None
    if not (launch.is_service or checkpoints.VARIABLE in env):
        if kept := await asyncio.to_thread(checkpoint_folder, launch):
            env[checkpoints.VARIABLE] = kept
            if env.get("NODE_RANK", "0") == "0":
                shared = env.get("NNODES", "1") != "1"
                command["checkpoints"] = {"path": kept, "user": user, "shared": shared}
    elif os.path.isabs(chosen := env.get(checkpoints.VARIABLE, "")) and not launch.spec.image:
        await asyncio.to_thread(checkpoints.make, chosen, user)
    if launch.spec.outputs:
        if launch.spec.image and not containers.shares_workdir(launch, workdir):
            raise TidelaneError(
                "its outputs need a workdir that is a folder of its node, or upload"
            )
        places = [workdir or home, *([str(own / "spare")] if account else [])]
        results.promise(folder, launch.spec.outputs, places, user)
    if launch.spec.image:
        engine = containers.find_engine()
        argv = containers.run_command(
            engine, folder, launch, env,
            account=account, own_folders=folders, workdir=workdir, memory_mib=memory_mib,
            checkpoint_dir=kept,
        )  # fmt: skip
        removal = containers.remove_command(engine, folder)
        return command | {"argv": argv, "env": base_env, "cwd": "/", "removal": removal}
    if account:
        base_env = {name: base_env[name] for name in _FOR_EVERYONE if name in base_env}
        command["user"] = user
        command["spare_cwd"] = str(own / "spare")
        (own / "spare").mkdir(mode=0o700, exist_ok=True)
        os.chown(own / "spare", account.uid, account.gid)
    if os.geteuid() == 0:
        command["cgroups"] = cgroups.plan(f"tidelane-{folder.name}", launch.cpu_milli, memory_mib)
    return command | {"argv": launch.command, "env": {**base_env, **env}, "cwd": workdir or home}


def checkpoint_folder(launch: Launch) -> str | None:
    """The one that the job names, or else the first that its owner can write. It is made."""
    account, chosen = account_of(launch.owner), launch.env.get(checkpoints.VARIABLE)
    places = filter(os.path.isabs, [chosen]) if chosen else _checkpoint_places(launch, account)
    return next((path for path in places if checkpoints.make(path, _user_of(account))), None)


def _user_of(account: UnixAccount | None) -> dict[str, Any] | None:
    return account and {"uid": account.uid, "gid": account.gid, "groups": account.groups}


def _checkpoint_places(launch: Launch, account: UnixAccount | None) -> list[str]:
    """From the one that other nodes most likely see, to one that any user can write.

    The workdir is not among them, since a job may need it to be empty or clean.
    """
    home = account.home if account else str(Path.home())
    roots = [os.environ.get(checkpoints.ROOT_VARIABLE)]
    if home and os.path.isdir(home):
        roots.append(os.path.join(home, checkpoints.IN_HOME))
    name = launch.checkpoint_name or launch.workload
    last_resort = os.path.join(scratch.OUTSIDE, f"tidelane-checkpoints-{name}")
    return [*(os.path.abspath(os.path.join(root, name)) for root in roots if root), last_resort]


def _offloads(launch: Launch) -> bool:
    return launch.spec.offload != "none"


def _fetch(folder: Path, own: Path, launch: Launch, account: UnixAccount | None) -> str:
    server = Transport(daemon_access(), timeout_s=120)
    try:
        packed = server.call("GET", f"/uploads/of/{folder.name}", bytes)
    except TidelaneError as error:
        raise TidelaneError(f"cannot fetch its workdir: {error}") from None
    finally:
        server.close()
    scratch.remove(str(target := own / "work"))
    unpack(packed, target)
    # The top folder goes last, so that its owner cannot change the tree while root walks it.
    for path in [*target.rglob("*"), target] if account else ():
        assert account
        os.chown(path, account.uid, account.gid, follow_symlinks=False)
    return str(target)
