"""Every page, command and metric says the same of one GPU or workload."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.live import until

expect = pytest.importorskip("playwright.sync_api").expect


def visit(page, live, place="", token=None):
    page.goto(f"{live.access['url']}/#token={token or live.access['token']}")
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    go(page, live, place)


def go(page, live, place):
    page.goto(f"{live.access['url']}/#/{place}")


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def fetch(live, path):
    return live.http(live.access["url"] + path)[1].decode()


@contextmanager
def request_in_flight(live, url):
    done = live.folder / "answered"
    done.unlink(missing_ok=True)
    with ThreadPoolExecutor() as pool:
        pool.submit(live.http, f"{url}/events?go={done}")
        try:
            yield
        finally:
            done.touch()


def both_gpus_are(page, live, word):
    go(page, live, "fleet")
    expect(page.locator("a.node")).to_have_attribute("title", re.compile(f", 2 {word}$"))
    go(page, live, "fleet/a")
    expect(page.locator("td .key")).to_have_text([word.title()] * 2)
    go(page, live, f"search?q=kind:gpu state:{word}")
    expect(page.locator("td .key")).to_have_text([word.title()] * 2)
    assert [gpu.activity for gpu in live.client.nodes()[0].gpus] == [word] * 2


def test_a_job_that_requests_hold_still_has_yielded_everywhere(page, box):
    box.sleeper("tune", gpu=2, gpu_memory="30GiB")
    url = box.serve(gpu=2, gpu_memory="40GiB")
    visit(page, box)
    now = page.locator(".figure", has_text="Workloads now")

    with request_in_flight(box, url):
        box.reaches("tune", "paused")
        expect(now).to_contain_text("1running0 waiting, 1 yielded")
        assert "Workloads: 1 running, 1 paused" in box.cli("top", "--once").stdout
        assert 'tidelane_workloads{state="paused",type="job"} 1.0' in fetch(box, "/metrics")
        assert json.loads(fetch(box, "/api/v1/search?q=state:paused"))["total"] == 1
        page.get_by_role("link", name="1 yielded").click()
        expect(row(page, "tune")).to_contain_text("paused")

    expect(page.get_by_text("No job has yielded")).to_be_visible()


def test_the_gpus_of_a_job_that_its_owner_paused_are_held(page, box):
    box.sleeper("train", gpu=2)
    box.client.pause("train")
    visit(page, box)

    both_gpus_are(page, box, "held")
    expect(row(page, "a:0")).to_contain_text("train is paused by its owner")


def test_the_gpus_of_a_replica_are_held_until_it_has_a_request(page, box):
    url = box.serve(gpu=2)
    visit(page, box)

    both_gpus_are(page, box, "held")
    with request_in_flight(box, url):
        both_gpus_are(page, box, "serving")


def test_the_gpus_of_a_drained_node_are_down(page, box):
    box.client.drain("a")
    visit(page, box)

    try:
        both_gpus_are(page, box, "down")
        until(lambda: 'use="down"} 2.0' in fetch(box, "/metrics"))
        assert json.loads(fetch(box, "/api/v1/search?q=state:draining"))["total"] == 3
    finally:
        box.client.undrain("a")
