"""Setting the demo up, playing it, and leaving nothing behind."""

import asyncio
import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
from rich.console import Console

from tidelane.client.api import Client
from tidelane.demo import scene, screen
from tidelane.demo.cluster import private_cluster
from tidelane.demo.figures import Figures, measure
from tidelane.demo.load import Played, level, play
from tidelane.formats.traffic import Series
from tidelane.host.daemon import race
from tidelane.model.errors import TidelaneError
from tidelane.model.protocol import HEARTBEAT_S
from tidelane.web import signed_in_link

LINES = 24
SET_UP_WITHIN_S = 60
EXAMPLE_PRICE = {"type": "price", "name": "example", "price": 3}
"""Per GPU-hour, so that the dashboard can show money."""


def run_demo(series: Series, credit: str, seconds: float, console: Console) -> Figures:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    emulate_gpus = None
    if real := scene.demo_hardware().real:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(real)
    else:
        emulate_gpus = f"H100:{scene.demo_hardware().gpus}"
    with (
        tempfile.TemporaryDirectory(prefix="tidelane-demo-") as folder,
        Path(folder, "output").open("w") as log,
        private_cluster(Path(folder), emulate_gpus, log) as access,
    ):
        client = Client(access.url, access.token)
        # Jobs go first. Else the small ones take the empty cards and leave none for the large one.
        specs = scene.specs(Path(folder))
        jobs = [job.name for job in client.apply([s for s in specs if s["type"] == "job"])]
        client.apply([EXAMPLE_PRICE, *(s for s in specs if s["type"] != "job")])
        url = _await_start(client, jobs)
        screen.introduce(console, credit, seconds, signed_in_link(access))
        played = Played()
        asyncio.run(
            race(
                play(series, seconds, url, access.token, played),
                _show(client, series, seconds, console),
            )
        )
        time.sleep(HEARTBEAT_S)  # The node reports its last pauses with its next heartbeat.
        details = [client.describe(name) for name in jobs]
        return measure(credit, played, details, {name: _log(client, name) for name in jobs})


def _await_start(client: Client, jobs: list[str]) -> str:
    deadline = time.monotonic() + SET_UP_WITHIN_S
    while time.monotonic() < deadline:
        chat = client.describe("chat")
        if chat.ready and chat.url and all("step 10 " in _log(client, name) for name in jobs):
            return chat.url
        time.sleep(0.1)
    reasons = "; ".join(
        f"{w.name} is {w.state} {w.reason}" for w in client.workloads(finished=True)
    )
    raise TidelaneError(f"the demo's workloads did not start: {reasons}")


def _log(client: Client, name: str) -> str:
    return b"".join(client.logs(name)).decode()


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
