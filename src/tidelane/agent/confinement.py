"""The shim's side of users, limits and containers: starting within them, and clearing up."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from tidelane.agent import cgroups, scratch

LEFTOVERS_FILE, GUEST_FILE = "leftovers.json", "guest"
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGHUP)
_REMOVAL_TIMEOUT_S = 60


def spawn(folder: str, command: dict[str, Any]) -> int:
    argv, env, groups = command["argv"], command["env"], command.get("cgroups", {})
    os.environ["PATH"] = env.get("PATH", os.defpath)
    if groups or "removal" in command:
        with open(os.path.join(folder, LEFTOVERS_FILE), "w") as file:
            json.dump({"cgroups": list(groups), "removal": command.get("removal")}, file)
    groups, unlimited = cgroups.make(groups)
    for remark in unlimited:
        _remark(remark)
    if not groups and "user" not in command:
        os.chdir(command["cwd"])
        with suppress(NotImplementedError):  # Conda's Python is built for a libc without `setsid`.
            return os.posix_spawnp(argv[0], argv, env, setsid=True, setsigdef=_IGNORED_BY_PYTHON)
    faults, tell = os.pipe()
    if (child := os.fork()) == 0:
        try:
            become(command, groups)
            os.execvpe(argv[0], argv, env)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            place = os.fsdecode(getattr(error, "filename", None) or argv[0])
            os.write(tell, json.dumps([0, cause, place]).encode())
        finally:
            os._exit(1)
    os.close(tell)
    with open(faults, "rb") as pipe:
        if fault := pipe.read():
            os.waitpid(child, 0)
            raise OSError(*json.loads(fault))
    return child


def guest_of(folder: str) -> int:
    """The init of the job's container, once the agent has found it; else 0."""
    with suppress(OSError, ValueError), open(os.path.join(folder, GUEST_FILE)) as file:
        return int(file.read())
    return 0


def leftovers_of(folder: str) -> dict[str, Any]:
    """The job's cgroups, and the command that removes its container."""
    with suppress(OSError, ValueError), open(os.path.join(folder, LEFTOVERS_FILE)) as file:
        return dict(json.load(file))
    return {"cgroups": [], "removal": None}


def clear_up(folder: str) -> bool:
    """All but the scratch folder, which may take long. Returns whether memory had run out."""
    scratch.bring_in_control(folder)
    leftovers = leftovers_of(folder)
    if removal := leftovers["removal"]:
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(removal, capture_output=True, timeout=_REMOVAL_TIMEOUT_S, check=False)
    ran_out = cgroups.ran_out_of_memory(leftovers["cgroups"])
    cgroups.remove(leftovers["cgroups"])
    return ran_out


def become(command: dict[str, Any], groups: list[str]) -> None:
    os.setsid()
    for number in (*_IGNORED_BY_PYTHON, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    cgroups.enter(groups)
    if user := command.get("user"):
        os.setgroups(user["groups"])
        os.setgid(user["gid"])
        os.setuid(user["uid"])
    # Only now: as root it could enter a folder that is closed to its owner.
    try:
        os.chdir(command["cwd"])
    except PermissionError:
        if not user:
            raise
        _remark(f"its owner may not enter {command['cwd']}, so it runs in an empty folder")
        os.chdir(command["spare_cwd"])


def _remark(text: str) -> None:
    print(f"tidelane: {text}", file=sys.stderr, flush=True)
