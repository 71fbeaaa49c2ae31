"""Closing the links and shells whose tokens have run out."""

import asyncio

from tidelane.server.auth.roles import OpenSockets
from tidelane.server.context import Context

EVERY_S = 10.0


async def begin(context: Context) -> None:
    while True:
        await asyncio.sleep(EVERY_S)
        await context.part(OpenSockets).close_lapsed()
