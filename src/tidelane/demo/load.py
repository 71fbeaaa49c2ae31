"""Playing a series as requests, each sent on time whether or not the last was answered."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import aiohttp
import numpy as np
from numpy.typing import NDArray

from tidelane.demo.scene import Callers
from tidelane.formats.traffic import Series


class Work(NamedTuple):
    """One request, by its replica's own account."""

    service: str
    gpus: list[str]
    began: float
    ended: float


@dataclass
class Played:
    began: float = 0
    ended: float = 0
    failed: int = 0
    latencies_s: list[float] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)


def level(series: Series, progress: NDArray[np.float64]) -> NDArray[np.float64]:
    """Traffic as a share of its peak, from 0 to 1 of the way through."""
    values = np.interp(progress * series.times_s[-1], series.times_s, series.values)
    return np.asarray(values / (max(series.values) or 1))


def arrivals(callers: Callers, seconds: float, seed: int) -> list[float]:
    """A Poisson process that follows the series, made by thinning one at the peak rate."""
    random = np.random.default_rng(seed)
    times = np.sort(random.uniform(0, seconds, random.poisson(callers.peak_per_s * seconds)))
    return list(times[random.random(len(times)) < level(callers.series, times / seconds)])


async def play(
    callers: Sequence[Callers], seconds: float, urls: Mapping[str, str], token: str, played: Played
) -> None:
    async def ask(session: aiohttp.ClientSession, caller: Callers) -> None:
        sent, url = time.monotonic(), f"{urls[caller.service]}/generate?tokens={caller.tokens}"
        try:
            async with session.get(url, raise_for_status=True) as response:
                answer = await response.json()
        except (aiohttp.ClientError, TimeoutError):
            played.failed += 1
        else:
            played.latencies_s.append(time.monotonic() - sent)
            gpus = answer["gpus"].split(",")
            played.work.append(Work(caller.service, gpus, answer["from"], answer["to"]))

    due = [(at_s, n) for n, each in enumerate(callers) for at_s in arrivals(each, seconds, n)]
    headers, connector = {"Authorization": f"Bearer {token}"}, aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(headers=headers, connector=connector) as session,
        asyncio.TaskGroup() as requests,
    ):
        played.began = time.time()
        for at_s, n in sorted(due):
            await asyncio.sleep(played.began + at_s - time.time())
            requests.create_task(ask(session, callers[n]))
        await asyncio.sleep(played.began + seconds - time.time())
    played.ended = time.time()
