"""A pool's lease: once it runs out the server starts the node's jobs elsewhere, so they end here.

The deadline is kept in a file, so that shims enforce it even if the agent is dead or frozen.
Shims import this module, so it must stay light.
"""

import os
import time
from contextlib import suppress

LOOK_EVERY_S = 1.0
_FILE = "lease"


def set_deadline(agent_folder: str, deadline_s: float | None) -> None:
    path = os.path.join(agent_folder, _FILE)
    # On a full disk the last deadline stands, which errs toward stopping.
    with suppress(OSError):
        if deadline_s is None:
            os.unlink(path)
        else:
            with open(f"{path}.new", "w") as file:
                file.write(repr(deadline_s))
            os.replace(f"{path}.new", path)


def has_lapsed(agent_folder: str) -> bool:
    try:
        with open(os.path.join(agent_folder, _FILE)) as file:
            return float(file.read()) < time.clock_gettime(time.CLOCK_BOOTTIME)
    except (OSError, ValueError):
        return False
