"""Where workloads ask for more than they use."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query

from tidelane.accounting.rightsizing import advise
from tidelane.model.team_views import Advice
from tidelane.model.units import SECOND
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Server
from tidelane.store.uses import read_uses

router = APIRouter(prefix="/api/v1", tags=["accounting"])

MAX_FINISHED = 5000
Seconds = Annotated[float, Query(ge=0, le=4e9)]


@router.get("/reports/rightsizing")
async def rightsizing(
    server: Server,
    _: Viewer,
    since: Seconds = 7 * 86_400,
    min_time: Seconds = 600,
    limit: Annotated[int, Query(ge=1, le=100_000)] = 1000,
) -> list[Advice]:
    """The largest savings first, among what runs and what ended in the last `since` seconds.

    Work that has not succeeded must have been measured for `min_time` seconds.
    """
    measuring, since_ns = server.usage, max(time.time_ns() - int(since * SECOND), 0)
    ended = read_uses(server.database, True, since_ns, MAX_FINISHED) + measuring.unsaved_endings
    # Of the runs of one name, the latest speaks for all.
    latest = {(use.owner, use.name): use for use in sorted(ended, key=lambda use: use.last_ns)}
    advice: list[Advice] = []
    for count, use in enumerate([*measuring.running.values(), *latest.values()], 1):
        advice += advise(use, int(min_time * SECOND))
        if count % 100 == 0:
            await asyncio.sleep(0)
    advice.sort(key=lambda each: (-each.saving_per_hour, -each.saving_gpus, each.id))
    return advice[:limit]
