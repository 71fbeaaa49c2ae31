"""The demo: a day of traffic, shown as it plays."""

import asyncio
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
from rich.console import Console

from tidelane.client.api import Client
from tidelane.demo import scene, screen
from tidelane.demo.figures import Figures, measure
from tidelane.demo.load import level
from tidelane.demo.performance import perform
from tidelane.formats.traffic import Series
from tidelane.host.home import Access
from tidelane.web import signed_in_link

LINES = 24


def run_demo(series: Series, credit: str, seconds: float, console: Console) -> Figures:
    async def watch(client: Client, access: Access) -> None:
        screen.introduce(console, hardware, day, credit, seconds, signed_in_link(access))
        await _show(client, series, seconds, console)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    hardware = scene.demo_hardware()
    with tempfile.TemporaryDirectory(prefix="tidelane-demo-") as folder:
        day = scene.demo_scene(Path(folder), series)
        return measure(credit, hardware, day, perform(day, hardware, seconds, Path(folder), watch))


async def _show(client: Client, series: Series, seconds: float, console: Console) -> None:
    began = time.monotonic()
    for line in range(LINES):
        await asyncio.sleep(began + (line + 0.5) * seconds / LINES - time.monotonic())
        progress = line / (LINES - 1)
        nodes, workloads = await asyncio.to_thread(lambda: (client.nodes(), client.workloads()))
        now = float(level(series, np.array([progress]))[0])
        console.print(
            screen.moment(round(progress * series.times_s[-1]), now, nodes[0].gpus, workloads)
        )
    await asyncio.Event().wait()
