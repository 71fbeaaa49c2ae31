"""Setting the demo up, playing it, and leaving nothing behind."""

import asyncio
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from rich.console import Console

from tidelane.client.api import Client
from tidelane.demo import scene, screen
from tidelane.demo.figures import Figures, measure
from tidelane.demo.load import Played, level, play
from tidelane.formats.traffic import Series
from tidelane.host.daemon import race
from tidelane.host.home import Access
from tidelane.host.trio import Trio
from tidelane.model.errors import TidelaneError
from tidelane.model.protocol import HEARTBEAT_S
from tidelane.web import signed_in_link

LINES = 24
SET_UP_WITHIN_S = 60
EXAMPLE_PRICE = {"type": "price", "name": "example", "price": 3}
"""Per GPU-hour, so that the dashboard can show money."""


def run_demo(series: Series, credit: str, seconds: float, console: Console) -> Figures:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="tidelane-demo-") as folder,
        _cluster(Path(folder)) as access,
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


@contextmanager
def _cluster(folder: Path) -> Iterator[Access]:
    os.environ["TIDELANE_HOME"] = str(folder / "state")
    os.environ.pop("TIDELANE_DATABASE", None)
    with (folder / "output").open("w+") as output:
        agent = ["--name=demo"]
        if real := scene.stage().real:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(real)
        else:
            agent.append(f"--emulate-gpus=H100:{scene.GPUS}")
        trio = Trio(["--port=0"], ["--port=0"], agent, output=output)
        try:
            if trio.start():
                raise TidelaneError(f"the demo did not start: {(folder / 'output').read_text()}")
            try:
                yield trio.access
            finally:
                _end_all(Client(trio.access.url, trio.access.token))
        finally:
            trio.stop()


def _end_all(client: Client) -> None:
    with suppress(TidelaneError, TimeoutError):
        for workload in [client.cancel(workload.id) for workload in client.workloads()]:
            client.wait(workload.id, timeout=SET_UP_WITHIN_S)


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
