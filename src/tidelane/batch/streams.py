"""Output files, named by Slurm's patterns."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO

_VARIABLES = {
    "A": "SLURM_ARRAY_JOB_ID",
    "a": "SLURM_ARRAY_TASK_ID",
    "j": "SLURM_JOB_ID",
    "N": "SLURMD_NODENAME",
    "n": "SLURM_NODEID",
    "s": "SLURM_STEP_ID",
    "t": "SLURM_PROCID",
    "u": "SLURM_JOB_USER",
    "x": "SLURM_JOB_NAME",
}
_NO_INDEX = "4294967294"


def file_name(pattern: str, env: Mapping[str, str]) -> str:
    if "\\" in pattern:
        return pattern.replace("\\", "")
    job, step = env["SLURM_JOB_ID"], env.get("SLURM_STEP_ID")
    known = {
        "%": "%",
        "A": job,
        "a": _NO_INDEX,
        "s": "batch",
        "J": f"{job}.{step}" if step else job,
    }
    known.update({letter: env[name] for letter, name in _VARIABLES.items() if name in env})

    def filled(match: re.Match[str]) -> str:
        value = known.get(match[2], match[0])
        return value.zfill(min(int(match[1] or 0), 10)) if match[2] in "AaJjnt" else value

    return re.sub(r"%(\d{0,9})(.)", filled, pattern)


def open_output(path: str, append: bool) -> BinaryIO:
    """Always in append mode, since several writers may share the file."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC)
    return open(os.open(path, flags, 0o666), "ab")
