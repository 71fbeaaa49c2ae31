"""Every page of the dashboard, on an empty fleet, with 36 services and at 1,000 nodes.

At 1,000 nodes it also times a scrape, and what watching costs the scheduler. The server, its
database and Chromium are real. It needs `testbeds/dashboard/install`.
"""

import argparse
import asyncio
import multiprocessing
import random
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from pathlib import Path
from statistics import mean, median

import aiohttp
import numpy as np

from benchmarks import dashboard_fleets as fleets
from benchmarks.figures import heading, latencies, row
from harness.browser import chromium
from harness.live import Live

LOADS, SCRAPES, ROUNDS, ROUND_S = 3, 20, 16, 2.5
WINDOW = {"width": 1400, "height": 900}
DRAWN = "main h1"
"""A page is drawn whole, once it has its data. One that cannot be shown has no title."""

# The seconds between each page's refreshes.
LISTS = {
    "": 1,
    "fleet": 2,
    "workloads": 2,
    "workloads?text=no-such-name": 2,
    "queues": 2,
    "cost": 30,
    "services": 2,
    "timeline": 2,
    "idle": 5,
    "data": 5,
    "search?q=state:pending": 30,
}
DETAILS = {
    "fleet/node-5": 1,
    "services/chat": 2,
    "timeline?text=chat": 2,
    "workloads/chat": 1,
    "workloads/sweep-6.5": 1,
}
PAGES = LISTS | DETAILS


@contextmanager
def opened(live: Live, browser, **settings) -> Iterator:
    """A signed-in tab with an empty cache. Errors in its console fail the benchmark."""
    with browser.new_context(viewport=WINDOW, **settings) as context:
        context.add_init_script(f"sessionStorage['tidelane-token'] = '{live.access['token']}'")
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        yield page
        assert not errors, errors


def time_pages(live: Live, browser, places: list[str]) -> dict[str, list[str]]:
    """Returns what each page asks the server for when it refreshes."""
    heading("Until a page is drawn, in a new browser with an empty cache and from another page")
    row("the health probe, as the floor", f"new {median(_floors(live, browser)):.0f} ms")
    asked = {}
    for place in places:
        took_ms, turned_ms = [], []
        for _ in range(LOADS):
            with opened(live, browser) as page:
                urls = set()
                page.on("request", lambda r, to=urls: r.resource_type == "fetch" and to.add(r.url))
                page.goto(f"{live.access['url']}/#/{place}", wait_until="commit")
                took_ms.append(page.evaluate(_WHEN_DRAWN, DRAWN))
                asked[place] = [u for u in urls if "/whoami" not in u and "/logs" not in u]
                turned_ms.append(_come_back(page, place))
        row(f"#/{place}", f"new {median(took_ms):.0f} ms, then {median(turned_ms):.0f} ms")
    return asked


def photograph(live: Live, browser, places: list[str], prefix: Path) -> None:
    with opened(live, browser) as page:
        for place in places:
            page.goto(f"{live.access['url']}/healthz")  # So that the last page is gone.
            page.goto(f"{live.access['url']}/#/{place}")
            page.locator(DRAWN).wait_for()
            page.get_by_text("Working it out").wait_for(state="hidden")
            name = re.sub(r"\W+", "-", place) or "overview"
            for scheme in ("light", "dark"):
                page.emulate_media(color_scheme=scheme)
                page.screenshot(path=f"{prefix}-{name}-{scheme}.png", full_page=True)


def _floors(live: Live, browser) -> Iterator[float]:
    for _ in range(LOADS):
        with browser.new_context() as context:
            page = context.new_page()
            page.goto(f"{live.access['url']}/healthz", wait_until="commit")
            yield page.evaluate(_WHEN_DRAWN, "pre")


def _come_back(page, place: str) -> float:
    page.evaluate("location.hash = '#/workloads/no-such-name'")
    page.get_by_text("This cannot be shown").wait_for()
    return page.evaluate(
        f"""async ([hash, selector]) => {{
            const began = performance.now();
            document.querySelector("main").replaceChildren();
            location.hash = hash;
            return (await ({_WHEN_DRAWN})(selector)) - began;
        }}""",
        [f"#/{place}", DRAWN],
    )


_WHEN_DRAWN = """(selector) => new Promise(function look(done, fail) {
    const found = document.querySelector(selector);
    const next = () => (found ? done(performance.now()) : look(done, fail));
    if (performance.now() > 60_000) fail(new Error(`${location.hash} was never drawn`));
    else requestAnimationFrame(() => setTimeout(next));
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
        await asyncio.sleep(random.random() * PAGES[place])
        while True:
            for url in asked[place] if watching.is_set() else ():
                async with session.get(url, raise_for_status=True) as response:
                    await response.read()
            await asyncio.sleep(PAGES[place])

    async def all_of_them() -> None:
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as session:
            await asyncio.gather(*(dashboard(session, p) for p in asked))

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
    latencies(f"{len(asked)} dashboards, one on each page above", delays[True])
    measures = {"p50": median, "mean": mean, "p99": lambda values: np.percentile(values, 99)}
    added = (
        f"{name} {of(delays[True]) / of(delays[False]) - 1:+.1%}" for name, of in measures.items()
    )
    row("added", ", ".join(added))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleet", action="append", choices=fleets.FLEETS, help="default: all")
    parser.add_argument("--nodes", type=int, default=1000, help="of the large fleet; at least 10")
    parser.add_argument("--page", action="append", help="what follows #/; default: every page")
    parser.add_argument("--history", type=float, default=60, help="seconds of traffic beforehand")
    parser.add_argument("--screenshots", type=Path, metavar="DIR", help="in light and in dark")
    parser.add_argument("--untimed", action="store_true", help="only take the screenshots")
    options = parser.parse_args()
    for name in options.fleet or fleets.FLEETS:
        places = options.page or [*(LISTS if name == "empty" else PAGES)]
        with (
            tempfile.TemporaryDirectory() as folder,
            Live(folder) as live,
            fleets.running(live, name, max(options.nodes, 10), options.history),
        ):
            now = fleets.overview(live)
            print(f"\nFleet: {name}. Nodes: {now['nodes']}. Workloads: {now['workloads']}.")
            with chromium() as browser:
                if options.screenshots:
                    photograph(live, browser, places, options.screenshots / name)
                asked = {} if options.untimed else time_pages(live, browser, places)
            if name == "large" and asked and not options.page:
                scrapes(live)
                scheduling(live, asked)


if __name__ == "__main__":
    main()
