"""Pages, scrapes and what watching costs the scheduler, at 1,000 nodes and 50,000 workloads.

The server, its database and Chromium are real. The nodes speak the agents' protocol and send a
heartbeat each second, but start no process. It needs `testbeds/dashboard/install`.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from statistics import mean, median

import aiohttp
import numpy as np

from benchmarks.figures import heading, latencies, row
from harness import crowd
from harness.browser import chromium
from harness.live import Live, until

DASHBOARDS = 10
# For each node: jobs, guaranteed GPUs and replicas.
JOBS = 50
QUEUES = {"pretrain": 3, "research": 1.6, "vision": 0.8, "evals": 0.4}
SERVICES = {"chat": 1.2, "code": 0.5, "embed": 0.2}
LOADS, SCRAPES, ROUNDS, ROUND_S = 3, 20, 16, 2.5

# For each page: what shows once it is usable, and the seconds between its refreshes.
PAGES = {
    "": (".chart", 1),
    "fleet": (".unit", 2),
    "fleet/node-50": ("tbody tr", 1),
    "workloads": ("tbody tr", 2),
    "workloads?text=no-such-name": (".empty", 2),
    "workloads/chat": (".timeline tbody tr", 1),
    "workloads/sweep-46.50": (".why", 1),
    "queues": ("tbody tr", 2),
    "cost": ("tbody tr", 30),
    "search?q=state:pending": ("tbody tr", 30),
}


def fill(live: Live, nodes: int) -> None:
    live.start("server", "server", "--port=0")
    crowd.join(live, nodes)
    client = live.client
    client.apply(
        [
            {"type": "price", "name": "h100", "price": 2.5},
            *(
                {"type": "queue", "name": q, "guarantee": round(gpus * nodes)}
                for q, gpus in QUEUES.items()
            ),
        ]
    )
    for name, replicas in SERVICES.items():
        spec = {
            "type": "service",
            "name": name,
            "run": "serve",
            "replicas": round(replicas * nodes),
        }
        client.apply([spec | {"gpu": 1, "gpu_memory": "40GiB"}])
    sizes = [{"gpu": 1, "gpu_memory": "30GiB"}, {"gpu": 1}, {"gpu": 2}, {"gpu": 4}, {"gpu": 8}]
    for number in range(JOBS):
        spec = {"name": f"sweep-{number}", "run": "train", "queue": [*QUEUES][number % len(QUEUES)]}
        client.submit(spec | sizes[number % len(sizes)] | {"array": nodes})
    until(lambda: sum(overview(live)["workloads"].values()) > JOBS * nodes, within=120)
    until(lambda: not {"starting", "stopping"} & overview(live)["workloads"].keys(), within=120)


def overview(live: Live) -> dict:
    time.sleep(0.5)
    return json.loads(live.http(f"{live.access['url']}/api/v1/overview")[1])


def pages(live: Live) -> dict[str, list[str]]:
    """Returns what each page asks the server for when it refreshes."""
    heading("Until a page is drawn, in a new browser with an empty cache and from another page")
    asked = {}
    with chromium() as browser:
        row("the health probe, as the floor", f"new {median(_floors(live, browser)):.0f} ms")
        for place, (usable, _) in PAGES.items():
            took_ms, turned_ms, urls = [], [], set()
            for _ in range(LOADS):
                with browser.new_context() as context:
                    token = live.access["token"]
                    context.add_init_script(f"sessionStorage['tidelane-token'] = '{token}'")
                    page = context.new_page()
                    page.on(
                        "request", lambda r, to=urls: r.resource_type == "fetch" and to.add(r.url)
                    )
                    page.goto(f"{live.access['url']}/#/{place}", wait_until="commit")
                    took_ms.append(page.evaluate(_WHEN_DRAWN, usable))
                    asked[place] = [u for u in urls if "/whoami" not in u and "/logs" not in u]
                    turned_ms.append(_come_back(page, place, usable))
                    urls.clear()
            row(f"#/{place}", f"new {median(took_ms):.0f} ms, then {median(turned_ms):.0f} ms")
    return asked


def _floors(live: Live, browser) -> Iterator[float]:
    for _ in range(LOADS):
        with browser.new_context() as context:
            page = context.new_page()
            page.goto(f"{live.access['url']}/healthz", wait_until="commit")
            yield page.evaluate(_WHEN_DRAWN, "pre")


def _come_back(page, place: str, usable: str) -> float:
    page.evaluate("location.hash = '#/workloads/no-such-name'")
    page.get_by_text("This cannot be shown").wait_for()
    return page.evaluate(
        f"""async ([hash, selector]) => {{
            const began = performance.now();
            document.querySelector("main").replaceChildren();
            location.hash = hash;
            return (await ({_WHEN_DRAWN})(selector)) - began;
        }}""",
        [f"#/{place}", usable],
    )


_WHEN_DRAWN = """(selector) => new Promise(function look(done) {
    const found = document.querySelector(selector);
    requestAnimationFrame(() => setTimeout(() => (found ? done(performance.now()) : look(done))));
})"""


def scrapes(live: Live) -> None:
    def timed(path: str) -> float:
        time.sleep(0.1)
        began = time.monotonic()
        assert live.http(live.access["url"] + path)[0] == 200
        return time.monotonic() - began

    heading("Prometheus")
    latencies("a scrape", [timed("/metrics") for _ in range(SCRAPES)])
    latencies("the health probe, as the floor", [timed("/healthz") for _ in range(SCRAPES)])


def _refresh_for_ever(token: str, asked: dict[str, list[str]], watching: Event) -> None:
    async def dashboard(session: aiohttp.ClientSession, place: str) -> None:
        await asyncio.sleep(random.random() * PAGES[place][1])
        while True:
            for url in asked[place] if watching.is_set() else ():
                async with session.get(url, raise_for_status=True) as response:
                    await response.read()
            await asyncio.sleep(PAGES[place][1])

    async def all_of_them() -> None:
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as session:
            await asyncio.gather(*(dashboard(session, p) for p in [*PAGES][:DASHBOARDS]))

    asyncio.run(all_of_them())


@contextmanager
def dashboards(live: Live, asked: dict[str, list[str]]) -> Iterator[Event]:
    """Their requests, at their pace. Ten browsers would compete with the server for its cores."""
    spawning = multiprocessing.get_context("spawn")
    watching = spawning.Event()
    process = spawning.Process(
        target=_refresh_for_ever, args=(live.access["token"], asked, watching)
    )
    process.start()
    try:
        yield watching
        assert process.is_alive(), "a dashboard's request failed"
    finally:
        process.kill()
        process.join()


def scheduling(live: Live, asked: dict[str, list[str]]) -> None:
    client, chance = live.client, random.Random(0)
    delays: dict[bool, list[float]] = {False: [], True: []}
    with dashboards(live, asked) as watching:
        for watched in [False, True, True, False] * (ROUNDS // 2):
            watching.set() if watched else watching.clear()
            ends = time.monotonic() + ROUND_S
            while time.monotonic() < ends:
                time.sleep(chance.expovariate(50))
                began = time.monotonic()
                job = client.submit({"name": "probe", "run": "true", "cpu": 1, "priority": 1})
                delays[watched].append(time.monotonic() - began)
                assert job.state == "starting", job.reason
                client.cancel(job.id)
    heading("From submitting a job until its placement is committed, in alternating rounds")
    latencies("no dashboard", delays[False])
    latencies(f"{DASHBOARDS} dashboards, one on each page above", delays[True])
    measures = {"p50": median, "mean": mean, "p99": lambda values: np.percentile(values, 99)}
    added = (
        f"{name} {of(delays[True]) / of(delays[False]) - 1:+.1%}" for name, of in measures.items()
    )
    row("added", ", ".join(added))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000, help="at least 100; each brings 50 jobs")
    nodes = max(parser.parse_args().nodes, 100)
    with tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        fill(live, nodes)
        now = overview(live)
        print(f"Nodes: {now['nodes']}. Workloads: {now['workloads']}.")
        asked = pages(live)
        scrapes(live)
        scheduling(live, asked)


if __name__ == "__main__":
    main()
