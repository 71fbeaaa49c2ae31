"""Playing a scene on a private cluster, and leaving nothing behind."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NamedTuple

from tidelane.client.api import Client
from tidelane.demo.cluster import private_cluster
from tidelane.demo.load import Played, play
from tidelane.demo.scene import DemoHardware, Scene
from tidelane.host.daemon import race
from tidelane.host.home import Access
from tidelane.model.errors import TidelaneError
from tidelane.model.protocol import HEARTBEAT_S
from tidelane.model.views import WorkloadDetail

SET_UP_WITHIN_S = 60
EXAMPLE_PRICE = {"type": "price", "name": "example", "price": 3}
"""Per GPU-hour, so that the dashboard can show money."""

Watcher = Callable[[Client, Access], Coroutine[Any, Any, None]]
"""Runs from the first request until it is cancelled."""


class Record(NamedTuple):
    played: Played
    jobs: list[WorkloadDetail]
    logs: dict[str, str]


def perform(
    scene: Scene, hardware: DemoHardware, seconds: float, folder: Path, watch: Watcher
) -> Record:
    emulate_gpus = None
    if hardware.real:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(hardware.real)
    else:
        emulate_gpus = f"H100:{hardware.gpus}"
    with (
        (folder / "output").open("w") as log,
        private_cluster(folder, emulate_gpus, log) as access,
    ):
        client = Client(access.url, access.token)
        # Jobs go first. Else the small ones take the empty cards and leave none for the large one.
        jobs = [job.name for job in client.apply(scene.of_type("job"))]
        client.apply([EXAMPLE_PRICE, *scene.of_type("service")])
        urls, played = _await_start(client, scene), Played()
        load = play(scene.callers, seconds, urls, access.token, played)
        asyncio.run(race(load, watch(client, access)))
        time.sleep(HEARTBEAT_S)  # The node reports its last pauses with its next heartbeat.
        details = [client.describe(name) for name in jobs]
        begun = [job.name for job in details if any(e.event == "started" for e in job.events)]
        return Record(played, details, {name: _log(client, name) for name in begun})


def _await_start(client: Client, scene: Scene) -> dict[str, str]:
    """Until each service has its minimum and the first jobs train. Returns the services' URLs."""
    may_be_empty = {s["name"] for s in scene.of_type("service") if s["replicas"].startswith("0")}
    deadline = time.monotonic() + SET_UP_WITHIN_S
    while time.monotonic() < deadline:
        workloads = client.workloads()
        services = [each for each in workloads if each.type == "service"]
        jobs = [w.name for w in workloads if w.type == "job" and w.state in ("starting", "running")]
        is_up = all(each.url and (each.ready or each.name in may_be_empty) for each in services)
        if is_up and jobs and all("step 10 " in _log(client, name) for name in jobs):
            return {each.name: each.url or "" for each in services}
        time.sleep(0.1)
    reasons = "; ".join(
        f"{w.name} is {w.state} {w.reason}" for w in client.workloads(finished=True)
    )
    raise TidelaneError(f"the demo's workloads did not start: {reasons}")


def _log(client: Client, name: str) -> str:
    return b"".join(client.logs(name)).decode()
