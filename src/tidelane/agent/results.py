"""Sending a job's `outputs` to the server when it has ended.

A note in the task's folder says that they are still owed. It keeps the job's copy of its workdir
from being removed, and tells an agent that restarts to send them.
"""

import asyncio
import json
import logging
import sys
from contextlib import closing, suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any

from tidelane.agent import scratch
from tidelane.agent.shim import LOG_FILE
from tidelane.client.transport import Transport
from tidelane.host.home import daemon_access, write_private
from tidelane.model.errors import TidelaneError, Unavailable

log = logging.getLogger(__name__)

PART_BYTES = 4 << 20
MAX_RETRY_S = 30.0
_PACKER = (sys.executable, "-P", "-m", "tidelane.agent.output_packer")


def promise(
    folder: Path, patterns: tuple[str, ...], workdirs: list[str], user: dict[str, Any] | None
) -> None:
    """The job runs in the first of `workdirs` that its owner may enter."""
    note = {"patterns": patterns, "workdirs": workdirs, "user": user}
    write_private(folder / scratch.OUTPUTS_OWED, json.dumps(note).encode())


def are_owed(folder: Path) -> bool:
    return (folder / scratch.OUTPUTS_OWED).exists()


async def deliver(folder: Path) -> None:
    """For as long as the server is away or has no room, it tries again."""
    pause_s = 0.25
    while True:
        try:
            await _send(folder)
        except Unavailable as error:
            log.warning("cannot send the outputs of %s yet: %s", folder.name, error)
            await asyncio.sleep(pause_s := min(pause_s * 2, MAX_RETRY_S))
            continue
        except (TidelaneError, OSError) as error:
            with suppress(OSError), (folder / LOG_FILE).open("a") as job_log:
                job_log.write(f"tidelane: outputs: none were kept: {error}\n")
        break
    await asyncio.to_thread(scratch.remove, scratch.path_of(str(folder)))
    (folder / scratch.OUTPUTS_OWED).unlink(missing_ok=True)


async def _send(folder: Path) -> None:
    path = f"/outputs/of/{folder.name}"
    with closing(Transport(daemon_access(), timeout_s=120)) as server:
        max_bytes = await asyncio.to_thread(server.call, "POST", path, int)
        with (
            (folder / scratch.OUTPUTS_OWED).open() as note,
            (folder / LOG_FILE).open("a") as errors,
        ):
            packer = await asyncio.create_subprocess_exec(
                *_PACKER, str(max_bytes), stdin=note, stdout=PIPE, stderr=errors
            )
        assert packer.stdout
        offset, last = 0, False
        try:
            while not last:
                try:
                    part = await packer.stdout.readexactly(PART_BYTES)
                except asyncio.IncompleteReadError as end:
                    part, last = end.partial, True
                    if await packer.wait():
                        raise TidelaneError("they could not be read.") from None
                query = {"offset": offset, "last": last}
                await asyncio.to_thread(server.call, "PUT", path, bytes, query=query, body=part)
                offset += len(part)
        finally:
            if packer.returncode is None:
                packer.kill()
                await packer.communicate()
