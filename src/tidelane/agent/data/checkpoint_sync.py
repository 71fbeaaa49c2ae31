"""The agent's side of a job's courier: restoring before the launch, and waiting after the end."""

import asyncio
import fcntl
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

from tidelane.agent import checkpoints
from tidelane.agent.accounts import account_of
from tidelane.agent.commands import checkpoint_folder
from tidelane.agent.shim import LOG_FILE, SHIM_FILE
from tidelane.model.errors import TidelaneError
from tidelane.model.protocol import Launch

LOCK_FILE = "courier.lock"
"""The courier holds it, so that any later agent can tell when it is done."""
_COURIER = (sys.executable, "-P", "-m", "tidelane.agent.data.courier")
_OF_THE_NODE = (
    "AWS_CA_BUNDLE", "AWS_EC2_METADATA_DISABLED", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY",
    "http_proxy", "https_proxy", "no_proxy", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH",
)  # fmt: skip


class CheckpointSync:
    def __init__(self, folder: Path, launch: Launch) -> None:
        self._folder, self._launch = folder, launch
        self._courier: subprocess.Popen[bytes] | None = None
        self._restored = False

    async def restore(self) -> None:
        """A job that began without its checkpoints would go on to replace them, so this raises."""
        launch = self._launch
        if launch.spec.image and checkpoints.VARIABLE in launch.env:
            raise TidelaneError(
                f"with checkpoints and an image, {checkpoints.VARIABLE} cannot be set"
            )
        if not (path := await asyncio.to_thread(checkpoint_folder, launch)):
            raise TidelaneError("its owner can write no checkpoint folder on its node")
        self._courier = courier = self._start(path)
        assert courier.stdout
        if (answer := await asyncio.to_thread(courier.stdout.readline)) != b"\n":
            reason = answer.decode().strip() or "its log says why"
            raise TidelaneError(f"its checkpoints cannot be restored: {reason}")
        self._restored = True

    def hand_over(self) -> None:
        """Tell the courier whom to accompany, or that the job did not start."""
        if not ((courier := self._courier) and courier.stdin):
            return
        threading.Thread(target=courier.wait, daemon=True).start()
        if not self._restored:
            courier.kill()
        with suppress(OSError, ValueError), courier.stdin:
            courier.stdin.write(b"%d\n" % json.loads((self._folder / SHIM_FILE).read_text())["pid"])

    async def sent(self, within_s: float) -> None:
        with suppress(OSError, TimeoutError), (self._folder / LOCK_FILE).open() as lock:
            async with asyncio.timeout(within_s):
                while not _takes(lock.fileno()):
                    await asyncio.sleep(0.05)

    def _start(self, path: str) -> subprocess.Popen[bytes]:
        launch, account = self._launch, account_of(self._launch.owner)
        env = {name: os.environ[name] for name in _OF_THE_NODE if name in os.environ}
        env["HOME"] = (account.home or "/") if account else str(Path.home())
        env |= {name: value for name, value in launch.env.items() if name.startswith("AWS_")}
        location = f"{str(launch.spec.checkpoints).rstrip('/')}/{launch.checkpoint_name}/"
        attempt, rank = launch.env["TIDELANE_RESTART_COUNT"], launch.env["NODE_RANK"]
        whose = "owner" if checkpoints.VARIABLE in launch.env else "job"
        with (
            (self._folder / LOCK_FILE).open("w") as lock,
            (self._folder / LOG_FILE).open("a") as log,
        ):
            _takes(lock.fileno())
            return subprocess.Popen(
                [*_COURIER, location, path, attempt, rank, whose],
                stdin=PIPE,
                stdout=PIPE,
                stderr=log,
                pass_fds=[lock.fileno()],
                env=env,
                cwd="/",
                start_new_session=True,
                user=account and account.uid,
                group=account and account.gid,
                extra_groups=account and account.groups,
            )


def _takes(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
