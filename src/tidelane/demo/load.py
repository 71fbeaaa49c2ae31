"""Playing a series as requests, each sent on time whether or not the last was answered."""

import asyncio
import time
from dataclasses import dataclass, field

import aiohttp
import numpy as np
from numpy.typing import NDArray

from tidelane.demo.scene import demo_hardware
from tidelane.formats.traffic import Series


@dataclass
class Played:
    began: float = 0
    ended: float = 0
    failed: int = 0
    latencies_s: list[float] = field(default_factory=list)
    work: list[tuple[int, float, float]] = field(default_factory=list)
    """For each answer, the replica's process and when it began and ended, by its own account."""


def level(series: Series, progress: NDArray[np.float64]) -> NDArray[np.float64]:
    """Traffic as a share of its peak, from 0 to 1 of the way through."""
    values = np.interp(progress * series.times_s[-1], series.times_s, series.values)
    return np.asarray(values / (max(series.values) or 1))


def arrivals(series: Series, seconds: float) -> list[float]:
    """A Poisson process that follows the series, made by thinning one at the peak rate."""
    random = np.random.default_rng(0)
    count = random.poisson(demo_hardware().peak_requests_per_s * seconds)
    times = np.sort(random.uniform(0, seconds, count))
    return list(times[random.random(len(times)) < level(series, times / seconds)])


async def play(series: Series, seconds: float, url: str, token: str, played: Played) -> None:
    async def ask(session: aiohttp.ClientSession) -> None:
        sent = time.monotonic()
        try:
            async with session.get(f"{url}/generate", raise_for_status=True) as response:
                answer = await response.json()
        except (aiohttp.ClientError, TimeoutError):
            played.failed += 1
        else:
            played.latencies_s.append(time.monotonic() - sent)
            played.work.append((answer["process"], answer["from"], answer["to"]))

    headers = {"Authorization": f"Bearer {token}"}
    async with aiohttp.ClientSession(headers=headers) as session, asyncio.TaskGroup() as requests:
        played.began = time.time()
        for at_s in arrivals(series, seconds):
            await asyncio.sleep(played.began + at_s - time.time())
            requests.create_task(ask(session))
        await asyncio.sleep(played.began + seconds - time.time())
    played.ended = time.time()
