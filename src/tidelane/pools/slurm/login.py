"""Running Slurm's commands, on the server's host or through SSH on a login node."""

import asyncio
import os
import re
import shlex
import signal
from collections.abc import Sequence
from contextlib import suppress
from subprocess import PIPE

from tidelane.model.errors import TidelaneError

TIMEOUT_S = 30
_SSH = ("ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10")
# sbatch hands its environment to the job, and the server's holds passwords.
_PASSED_ON = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|LD_LIBRARY_PATH|PYTHONPATH|SLURM_CONF(_SERVER)?"
)
# A login node's profile may set these, and a pilot that they hid would be taken for gone.
_FILTERS = (
    "SQUEUE_ACCOUNT SQUEUE_LICENSES SQUEUE_PARTITION SQUEUE_QOS SINFO_PARTITION "
    "SCANCEL_ACCOUNT SCANCEL_PARTITION SCANCEL_QOS SCANCEL_STATE"
)


class CommandFailed(TidelaneError):
    """The command ran, and said no."""


class Login:
    def __init__(self, ssh: Sequence[str]) -> None:
        self._ssh = ssh

    async def run(self, *command: str) -> str:
        return await self._run(command[0], f"unset {_FILTERS}; {shlex.join(command)}")

    async def submit(self, folder: str, options: Sequence[str], script: str) -> None:
        """The script goes by standard input, so that what it holds shows in no command line."""
        place = shlex.quote(folder)
        line = f"mkdir -p {place} && cd {place} && {shlex.join(['sbatch', '--parsable', *options])}"
        await self._run("sbatch", line, script, enough=re.compile(rb"\d+(;\S+)?\n"))

    async def _run(
        self, name: str, line: str, text: str = "", enough: re.Pattern[bytes] | None = None
    ) -> str:
        """Its output. A line that matches `enough` counts as success, even if it then hangs."""
        env = {key: value for key, value in os.environ.items() if _PASSED_ON.fullmatch(key)}
        command = (*_SSH, *self._ssh, line) if self._ssh else ("/bin/sh", "-c", line)
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=None if self._ssh else env,
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                start_new_session=True,
                limit=1 << 24,
            )
        except OSError as error:
            raise CommandFailed(f"cannot run {command[0]}: {error.strerror}") from None
        assert process.stdin
        assert process.stdout
        assert process.stderr
        complaints, lines = asyncio.create_task(process.stderr.read()), []
        try:
            async with asyncio.timeout(TIMEOUT_S):
                with suppress(OSError, RuntimeError):  # It may have failed already.
                    process.stdin.write(text.encode())
                    process.stdin.close()
                async for output in process.stdout:
                    lines.append(output.decode(errors="replace"))
                    if enough and enough.fullmatch(output):
                        return "".join(lines)
                if await process.wait():
                    said = (await complaints).decode(errors="replace").strip().splitlines()
                    raise CommandFailed(" ".join(said[-3:]) or f"{name} failed")
                return "".join(lines)
        except TimeoutError:
            raise TidelaneError(f"{name} did not answer within {TIMEOUT_S}s") from None
        finally:
            complaints.cancel()
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
