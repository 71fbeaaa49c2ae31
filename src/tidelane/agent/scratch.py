"""A job's own folder, which goes when the job ends. Shims import this, so it stays light.

The agent's state folder is closed to other users, so theirs lies outside it, behind a link.
"""

import os
import shutil
import subprocess
from contextlib import suppress

OUTSIDE = "/var/tmp"
SCRATCH, CONTROL = "scratch", "control"
OUTPUTS_OWED = "outputs.json"


def path_of(task_folder: str) -> str:
    return os.path.realpath(os.path.join(task_folder, SCRATCH))


def make_outside(task_folder: str, gid: int) -> None:
    """With the control folder in it. Its name cannot be guessed, and only the group can pass."""
    if os.path.lexists(link := os.path.join(task_folder, SCRATCH)):
        return
    os.mkdir(path := os.path.join(OUTSIDE, f"tidelane-{os.urandom(12).hex()}"), 0o700)
    os.symlink(path, link)
    os.chown(path, 0, gid)
    os.chmod(path, 0o710)
    os.mkdir(control := os.path.join(path, CONTROL))
    os.symlink(control, os.path.join(task_folder, CONTROL))


def bring_in_control(task_folder: str) -> None:
    """The agent still has to read when the job last saved."""
    control = os.path.join(task_folder, CONTROL)
    with suppress(OSError):
        outside = os.readlink(control)
        os.unlink(control)
        os.mkdir(control)
        shutil.copystat(f"{outside}/saved", shutil.copyfile(os.devnull, f"{control}/saved"))


def spent_part_of(task_folder: str) -> str | None:
    """What to remove when the job has ended. Outputs that are still to be sent keep it all."""
    return None if os.path.exists(os.path.join(task_folder, OUTPUTS_OWED)) else path_of(task_folder)


def remove(path: str) -> None:
    try:
        shutil.rmtree(path, ignore_errors=True)
    except RecursionError:  # Before Python 3.12, a tree that is a thousand folders deep.
        subprocess.run(["/bin/rm", "-rf", "--", path], capture_output=True, check=False)
