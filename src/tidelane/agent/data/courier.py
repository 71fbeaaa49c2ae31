"""The process that carries one job's checkpoints from and to its bucket, as the job's owner.

It restores the folder and writes one line: empty, or why it could not. It then reads the process
id of the job's shim, and saves until that has ended. So it outlives the agent, as the job does.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tidelane.model.errors import TidelaneError

if TYPE_CHECKING:
    from tidelane.agent.data.checkpoint_store import CheckpointStore

QUIET_S = 5.0
"""The folder is sent when nothing in it has changed for so long."""
RESTLESS_LOOKS = 120
"""After so many looks in a row have found the folder changed, the job's log says so."""
RENEW_EVERY_S = 10.0
LAST_TRIES = 5


class Courier:
    def __init__(self, store: "CheckpointStore", folder: Path) -> None:
        self._store, self._folder, self._last_fault = store, folder, ""

    def accompany(self, shim_pid: int) -> None:
        from tidelane.agent.data.checkpoint_store import listing

        threading.Thread(target=self._keep_renewing, daemon=True).start()
        seen, restless = listing(self._folder), 0
        while _outlasts(shim_pid, QUIET_S):
            restless = 0 if seen == (seen := listing(self._folder)) else restless + 1
            if not restless:
                self._attempt(partial(self._store.save, seen))
            elif restless == RESTLESS_LOOKS:
                _remark("the folder has not been quiet, so it is not sent. Keep logs out of it")
        for tried in range(LAST_TRIES):
            if self._attempt(lambda: self._store.save(listing(self._folder))):
                break
            time.sleep(2**tried)

    def _keep_renewing(self) -> None:
        while True:
            time.sleep(RENEW_EVERY_S)
            self._attempt(self._store.renew)

    def _attempt(self, action: Callable[[], None]) -> bool:
        """The job goes on whatever becomes of its bucket. Its log is told of each new fault."""
        try:
            action()
        except (TidelaneError, OSError) as error:
            if str(error) != self._last_fault:
                self._last_fault = str(error)
                _remark(f"they cannot be sent: {error}")
            return False
        return True


def _outlasts(pid: int, time_s: float) -> bool:
    """By signal, since /proc may hide root's processes."""
    until_s = time.monotonic() + time_s
    with suppress(ProcessLookupError):
        while time.monotonic() < until_s:
            with suppress(PermissionError):
                os.kill(pid, 0)
            time.sleep(0.1)
        return True
    return False


def _remark(text: str) -> None:
    print(f"tidelane: checkpoints: {text}", file=sys.stderr, flush=True)


def main(location: str, folder: str, attempt: str, rank: str, whose: str) -> None:
    """Every member of a gang restores, and the first one saves.

    `whose` is "job" unless the owner chose the folder, which may then hold other files too.
    """
    os.nice(10)
    try:
        from tidelane.agent.data.checkpoint_store import CheckpointStore
        from tidelane.agent.data.s3 import Bucket

        bucket = Bucket(location, region=os.environ.get("AWS_REGION"))
        store = CheckpointStore(bucket, Path(folder), int(attempt))
        if restored := store.restore():
            _remark(f"restored {restored} of the job's files from {location}")
        if rank == "0":
            if whose == "job":
                store.remove_outdated()
            store.renew(writing=True)
    except ImportError:
        return print('its agent needs "pip install tidelane[s3]"')
    except (TidelaneError, OSError) as error:
        return print(error)
    print(flush=True)
    if rank == "0":
        if shim_pid := sys.stdin.readline().strip():
            Courier(store, Path(folder)).accompany(int(shim_pid))
        with suppress(TidelaneError):
            store.renew(writing=False)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
