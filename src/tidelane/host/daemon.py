"""Running a long-lived process until it is told to end."""

import asyncio
import resource
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvloop

from tidelane.host.log_format import configure_logging
from tidelane.model.errors import Refused


def run_daemon(main: Coroutine[Any, Any, None]) -> None:
    try:
        configure_logging()
    except Refused:
        main.close()
        raise
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    uvloop.run(_until_signal(main))


async def _until_signal(main: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(main)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task


async def race(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run until the first one ends, then cancel the rest. Its error comes out as it is."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def woken(event: asyncio.Event, within_s: float | None = None) -> None:
    """Wait for an event or a time-out, and clear the event."""
    with suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            await event.wait()
    event.clear()
