"""The pages that look back: a service's, where idle time goes, and the timeline of GPUs."""

import csv
import json
import re
import sys
import time
from pathlib import Path

import pytest

from harness import crowd
from harness.live import until
from harness.teams import User
from harness.visiting import MARKUP, row, visit

expect = pytest.importorskip("playwright.sync_api").expect

CHAT = [sys.executable, str(Path(crowd.__file__).with_name("chat_double.py"))]


def figure(page, title):
    return page.locator(".figure").filter(has=page.get_by_role("heading", name=title))


def ask(live, url, key):
    body = {"model": "m", "messages": [{"content": "one two three"}], "max_tokens": 5}
    until(lambda: live.http(f"{url}/v1/chat/completions", json.dumps(body).encode(), key)[0] == 200)


def make_key(live, name, service):
    return User(live).call("POST", "/keys", {"name": name, "services": [service]})["key"]


def test_a_new_cluster_says_how_to_get_a_service(page, box):
    visit(page, box, "services")

    expect(page.get_by_text("No service yet")).to_be_visible()


def test_a_services_page_has_its_traffic_objective_tokens_forecast_and_keys(page, box):
    url = box.serve("chat", run=CHAT, gpu=1, ttft="30s")
    slow_url = box.serve("slow", run=CHAT, gpu=1, ttft="0.01ms")
    points = [[time.time() - minutes * 60, 4] for minutes in range(0, 120, 5)]
    box.http(
        f"{box.access['url']}/api/v1/workloads/chat/history",
        json.dumps({"points": points}).encode(),
    )
    key = make_key(box, "website", "chat")
    for _ in range(4):
        ask(box, url, key)
    ask(box, slow_url, None)
    visit(page, box, "services")

    expect(row(page, "slow")).to_contain_text("missed")
    page.get_by_role("link", name="chat").click()
    expect(figure(page, "Traffic")).to_contain_text("4 requests, 0 failed")
    expect(figure(page, "Time to first token")).to_contain_text("Meets 30 s")
    expect(figure(page, "Tokens")).to_contain_text("12 in, 20 out")
    expect(figure(page, "Replicas now")).to_contain_text("1awake")
    expect(page.locator(".trace.expected")).to_have_attribute("d", re.compile("^M"))
    expect(row(page, "website")).to_contain_text("32")

    page.get_by_role("button", name="Revoke").click()
    expect(page.get_by_text("No key yet")).to_be_visible()
    until(lambda: box.http(url, token=key)[0] == 401)


def test_its_owner_undoes_a_rollout_and_others_see_neither_the_button_nor_the_keys(page, box):
    box.serve("shop", gpu=1)
    box.serve("shop", gpu=1, env={"VERSION": "2"})
    make_key(box, "private-key", "shop")
    place = f"services/{box.client.describe('shop').id}"

    visit(page, box, place, box.token("bob"))
    expect(page.get_by_text("and admins can see them")).to_be_visible()
    expect(row(page, "current")).to_contain_text("env")
    assert page.get_by_role("button", name="Undo").count() == 0
    answer = box.http(f"{box.access['url']}/dashboard/{place}", token=box.token("eve"))[1]
    assert b"private-key" not in answer
    assert b"VERSION" not in answer

    visit(page, box, place)
    page.get_by_role("button", name="Undo, to revision 1").click()
    until(lambda: not box.client.describe("shop").spec.get("env"))
    expect(row(page, "rolled back")).to_contain_text("undone by")


def test_a_service_is_credited_with_the_training_between_its_requests(page, live):
    live.up("H100:1", gateway=False)
    spec = {"type": "service", "name": "chat", "run": CHAT, "gpu": 1, "gpu_memory": "40GiB"}
    live.client.apply([{"type": "price", "name": "h100", "price": 3600}, spec])
    live.reaches("chat", "running")
    live.sleeper("tune", gpu=1, gpu_memory="30GiB")
    visit(page, live, "services/chat")

    expect(figure(page, "Lent to training")).to_contain_text(re.compile(r"\$[\d.]+, from its peak"))

    def agrees_with_the_overview():
        fleet = User(live).get("/history")["reclaimed_gpu_hours"]
        [chat] = json.loads(live.http(f"{live.access['url']}/dashboard/services")[1])["rows"]
        return chat["reclaimed_gpu_hours"] == pytest.approx(fleet)

    until(agrees_with_the_overview)


def test_idle_time_has_the_same_causes_on_the_page_and_in_the_command(page, box):
    box.serve("spare", gpu=1, replicas=2, ready=2)
    visit(page, box, "")
    page.get_by_role("link", name="The rest").click()

    expect(row(page, "Headroom")).to_contain_text("Make replicas a range")
    expect(page.locator(".band.headroom")).to_be_visible()
    printed = csv.DictReader(box.cli("report", "idle", "--csv").stdout.splitlines())
    shares = {line["cause"]: float(line["share"]) for line in printed}
    assert len(shares) == page.locator("tbody tr").count() == 8
    assert shares["headroom"] > 0
    assert "Headroom: Make `replicas` a range" in box.cli("report", "idle").stdout

    row(page, "Headroom").get_by_role("link", name="spare").click()
    expect(page.get_by_role("heading", name="spare")).to_be_visible()


def test_the_timeline_shows_a_hand_over_and_still_does_after_a_crash(page, live):
    live.up("H100:1", gateway=False)
    live.sleeper("low", gpu=1)
    live.sleeper("urgent", gpu=1, priority=9)
    live.kill("server")
    live.start("server")
    visit(page, live, "timeline")

    gpu = page.get_by_role("group", name="a GPU 0")
    expect(gpu.locator(".hand-over")).to_have_attribute(
        "title", re.compile("^low.*urgent", re.DOTALL)
    )
    expect(gpu.locator(".by-job").last).to_have_attribute("title", re.compile("^urgent"))
    expect(row(page, "low")).to_contain_text("evict")
    gpu.locator(".by-job").last.dispatch_event("click")
    expect(page.get_by_role("heading", name="urgent")).to_be_visible()


def test_a_large_fleets_timeline_is_paged_and_filtered(page, live):
    live.start("server", "server", "--port=0")
    crowd.join(live, 21)
    live.submit("needle", "train", gpu=8, selector={"rack": "r2"})
    visit(page, live, "timeline")

    expect(page.get_by_text("Nodes 1 to 8 of 21")).to_be_visible()
    expect(page.locator(".track")).to_have_count(64)
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".lanes h3 a").nth(2)).to_have_text("node-10")

    page.get_by_placeholder("Node, rack, pool or workload").fill("needle")
    expect(page.locator(".lanes h3 a")).to_have_text(["node-20"])


def test_markup_stays_text(page, box):
    """The server refuses such names, so they are put into its answers on the way."""

    def mark(asked):
        answer = asked.fetch()
        asked.fulfill(response=answer, body=re.sub("marked|spare", MARKUP, answer.text()))

    box.serve("marked", gpu=1)
    make_key(box, "marked", "marked")
    page.route(re.compile("/dashboard/|/reports/"), mark)

    for place in ("services", "services/marked", "idle", "timeline"):
        visit(page, box, place)
        expect(page.get_by_text(MARKUP).or_(page.get_by_title(MARKUP)).first).to_be_visible()
        assert page.locator("main img, main b:text('bold')").count() == 0
    page.unroute_all(behavior="ignoreErrors")
