"""`TIDELANE_CHECKPOINT_DIR`, the folder that a job keeps over its restarts.

It lies in places that the job's owner controls, so it is made and tidied with the owner's rights
and never with root's. Keepers import this, so it stays light.
"""

import os
import subprocess
from typing import Any

VARIABLE, ROOT_VARIABLE = "TIDELANE_CHECKPOINT_DIR", "TIDELANE_CHECKPOINT_ROOT"
SUBFOLDER = ".tidelane/checkpoints"
AUTO_RESUME = "auto-resume"
"""Where `tidelane.torch._resume` saves."""
_MAKE = 'mkdir -p -m 700 -- "$0" || mkdir -p -m 700 -- "$0" && [ -w "$0" ]'
"""Twice, since another job that ends may remove an empty parent in between."""


def make(path: str, user: dict[str, Any] | None) -> bool:
    """Returns whether the user can write there."""
    return _run_as(user, _MAKE, path)


def tidy(path: str, user: dict[str, Any] | None, succeeded: bool) -> None:
    """What the job has put there itself always stays."""
    lines = [f'rm -rf -- "$0/{AUTO_RESUME}"'] if succeeded else []
    parent = os.path.dirname(path)
    empties = [parent, os.path.dirname(parent)] if parent.endswith(f"/{SUBFOLDER}") else []
    _run_as(user, "; ".join([*lines, 'exec rmdir -- "$0" "$@"']), path, *empties)


def _run_as(user: dict[str, Any] | None, line: str, *arguments: str) -> bool:
    user = user or {}
    done = subprocess.run(
        ["/bin/sh", "-c", line, *arguments],
        env={"PATH": os.defpath},
        cwd="/",
        user=user.get("uid"),
        group=user.get("gid"),
        extra_groups=user.get("groups"),
        capture_output=True,
        check=False,
    )
    return done.returncode == 0
