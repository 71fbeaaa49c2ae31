"""The fleets on which `benchmarks.dashboard` opens the pages.

Their nodes speak the agents' protocol and send a heartbeat each second, but start no process.
Their gateway reports a wave of traffic for each service, but carries none.
"""

import json
import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness import crowd
from harness.live import Live, until
from harness.reported_traffic import reported_traffic
from harness.teams import User
from tidelane.model.reports import Demand

FLEETS = ("empty", "services", "large")
# For each node: guaranteed GPUs, and the replicas of the busy services at their peaks.
QUEUES = {"pretrain": 3, "research": 1.6, "vision": 0.8, "evals": 0.4}
BUSY = {"chat": 1.2, "code": 0.5, "embed": 0.2}
QUIET = {f"model-{number}": 1 for number in range(36 - len(BUSY))}
SIZES = [{"gpu": 1, "gpu_memory": "30GiB"}, {"gpu": 1}, {"gpu": 2}, {"gpu": 4}, {"gpu": 8}]
CONCURRENCY, REQUEST_S, WAVE_S, DAY_S = 8, 2, 90, 86_400


@contextmanager
def running(live: Live, fleet: str, large_nodes: int, history_s: float) -> Iterator[None]:
    live.start("server", "server", "--port=0")
    if fleet == "empty":
        yield
        return
    nodes, jobs_each = (large_nodes, 50) if fleet == "large" else (16, 8)
    crowd.join(live, nodes)
    peaks = {name: math.ceil(share * nodes) for name, share in BUSY.items()} | QUIET
    _declare(live, nodes, peaks, fixed=fleet == "large")
    services = {live.client.describe(name).id: peak for name, peak in peaks.items()}
    views = [live.client.describe(id_) for id_ in services]
    with reported_traffic(live, views, lambda second: _wave(services, second)):
        _submit(live, nodes, jobs_each)
        _furnish(live, peaks["chat"])
        time.sleep(history_s)
        yield


def overview(live: Live) -> dict:
    time.sleep(0.5)
    return json.loads(live.http(f"{live.access['url']}/api/v1/overview")[1])


def _declare(live: Live, nodes: int, peaks: dict[str, int], fixed: bool) -> None:
    """Services of a fixed size cause no hand-overs, which would blur the scheduler's timings."""
    queues = ({"name": name, "guarantee": round(gpus * nodes)} for name, gpus in QUEUES.items())
    price = {"type": "price", "name": "h100", "price": 2.5}
    live.client.apply([price, *({"type": "queue"} | queue for queue in queues)])
    common = {"type": "service", "run": "serve", "gpu": 1, "ttft": "500ms", "idle_timeout": "5s"}
    for name, peak in peaks.items():
        size = {"replicas": peak if fixed else f"1..{peak}", "concurrency": CONCURRENCY}
        memory = {"gpu_memory": "40GiB" if name in BUSY else "16GiB"}
        live.client.apply([common | size | memory | {"name": name, "offload": "vllm"}])


def _submit(live: Live, nodes: int, jobs_each: int) -> None:
    for number in range(jobs_each):
        spec = {"name": f"sweep-{number}", "run": "train", "queue": [*QUEUES][number % len(QUEUES)]}
        live.client.submit(spec | SIZES[number % len(SIZES)] | {"array": nodes})
    until(lambda: sum(overview(live)["workloads"].values()) > jobs_each * nodes, within=300)
    until(lambda: not {"starting", "stopping"} & overview(live)["workloads"].keys(), within=300)


def _furnish(live: Live, peak: int) -> None:
    """Two weeks of history and some keys for one service, reservations, and data being fetched."""
    admin, now_s = User(live), time.time()
    times_s = range(round(now_s) - 14 * DAY_S, round(now_s), 300)
    points = [(at_s, 1.1 - math.cos(2 * math.pi * at_s / DAY_S)) for at_s in times_s]
    admin.call("POST", "/workloads/chat/history", {"points": points, "peak_replicas": peak}, bytes)
    for name in ("website", "mobile-app", "evaluations"):
        admin.call("POST", "/keys", {"name": name, "services": ["chat"], "rpm": 6000})
    repair = {"name": "new-fans", "node_list": "node-1", "from": "4m", "reason": "replacing fans"}
    launch = {"name": "launch", "gpu": 16, "from": "3h", "queue": "pretrain"}
    admin.apply(*({"type": "reservation", "lasts": "2h"} | each for each in (repair, launch)))
    sources = [{"location": "s3://corpora/web"}]
    admin.apply(
        {"type": "node", "name": "node-2", "cache": "4TiB"},
        {"type": "dataset", "name": "web-text", "size": "900GiB", "sources": sources},
    )
    admin.submit("tokenize", data="web-text", cpu=8)


def _wave(peaks: dict[str, int], second: int) -> Iterator[Demand]:
    chance = random.Random(second)
    for place, (service, peak) in enumerate(peaks.items()):
        level = 0.5 - 0.4 * math.cos(2 * math.pi * (second / WAVE_S + place / 5))
        in_hand = level * CONCURRENCY * (peak if peak > 1 else 0.2)
        requests = math.ceil(in_hand / REQUEST_S)
        took_us = tuple(
            round(chance.lognormvariate(math.log(90_000 + level * 140_000), 0.35))
            for _ in range(min(requests, 50))
        )
        counts = {"requests": requests, "first_tokens": requests}
        yield Demand(
            service, in_hand, in_hand, **counts, latencies_us=took_us, first_token_us=took_us
        )
