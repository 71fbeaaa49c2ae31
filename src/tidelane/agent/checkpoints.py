"""`TIDELANE_CHECKPOINT_DIR`, the folder that a job keeps over its restarts.

It lies in places that the job's owner controls, so it is made and tidied with the owner's rights
and never with root's. Shims import this, so it stays light.
"""

import os
import subprocess
from typing import Any

VARIABLE, ROOT_VARIABLE = "TIDELANE_CHECKPOINT_DIR", "TIDELANE_CHECKPOINT_ROOT"
IN_HOME, IN_VOLUME = ".local/state/tidelane-checkpoints", ".tidelane/checkpoints"
AUTO_RESUME = "auto-resume"
"""Where `tidelane.torch._resume` saves."""
_MAKE = """
mkdir -p -m 700 -- "$0" && [ -w "$0" ] || exit
if [ -k "${0%/*}" ]; then [ -O "$0" ] && [ ! -h "$0" ]; fi
"""
"""In a place that all can write, such as /var/tmp, another user may have made it first."""


def make(path: str, user: dict[str, Any] | None) -> bool:
    """Returns whether the user can write there."""
    return _run_as(user, _MAKE, path)


def tidy(path: str, user: dict[str, Any] | None, succeeded: bool) -> None:
    """What the job has put there itself always stays."""
    lines = [f'rm -rf -- "$0/{AUTO_RESUME}"'] if succeeded else []
    _run_as(user, "; ".join([*lines, 'exec rmdir -- "$0"']), path)


def _run_as(user: dict[str, Any] | None, line: str, path: str) -> bool:
    user = user or {}
    done = subprocess.run(
        ["/bin/sh", "-c", line, path],
        env={"PATH": os.defpath},
        cwd="/",
        user=user.get("uid"),
        group=user.get("gid"),
        extra_groups=user.get("groups"),
        capture_output=True,
        check=False,
    )
    return done.returncode == 0
