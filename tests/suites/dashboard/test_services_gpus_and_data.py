"""The pages of services, idle time, the timeline of GPUs and data."""

import csv
import json
import re
import sys
import time
from pathlib import Path

import pytest

from harness import crowd
from harness.live import Live, until
from harness.teams import User
from harness.visiting import MARKUP, row, visit
from tidelane.model.hosting import VIRTUAL_MACHINE_LABEL

expect = pytest.importorskip("playwright.sync_api").expect

CHAT = [sys.executable, str(Path(crowd.__file__).with_name("chat_double.py"))]


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Nodes that start no process and fetch nothing."""
    with Live(tmp_path_factory.mktemp("crowded")) as live:
        live.start("server", "server", "--port=0")
        crowd.join(live, 21)
        yield live


@pytest.fixture(scope="module")
def small_cluster(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("small")) as live:
        yield live.up("H100:1", gateway=False)


@pytest.fixture
def one_gpu(small_cluster):
    yield small_cluster
    for workload in small_cluster.client.workloads():
        small_cluster.client.cancel(workload.id)
    until(lambda: not small_cluster.client.workloads())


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
    expect(figure(page, "Mean traffic")).to_contain_text("4 requests, 0 failed")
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


def test_a_service_is_credited_with_the_training_between_its_requests(page, one_gpu):
    spec = {"type": "service", "name": "chat", "run": CHAT, "gpu": 1, "gpu_memory": "40GiB"}
    one_gpu.client.apply([{"type": "price", "name": "h100", "price": 3600}, spec])
    one_gpu.reaches("chat", "running")
    one_gpu.sleeper("tune", gpu=1, gpu_memory="30GiB")
    visit(page, one_gpu, "services/chat")

    expect(figure(page, "Lent to training")).to_contain_text(re.compile(r"\$[\d.]+, from its peak"))

    def agrees_with_the_overview():
        fleet = User(one_gpu).get("/history")["reclaimed_gpu_hours"]
        [chat] = json.loads(one_gpu.http(f"{one_gpu.access['url']}/dashboard/services")[1])["rows"]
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


def test_the_timeline_shows_a_hand_over_and_still_does_after_a_crash(page, one_gpu):
    one_gpu.sleeper("low", gpu=1)
    one_gpu.sleeper("urgent", gpu=1, priority=9)
    one_gpu.kill("server")
    one_gpu.start("server")
    visit(page, one_gpu, "timeline")

    gpu = page.get_by_role("group", name="a GPU 0")
    expect(gpu.locator(".hand-over")).to_have_attribute(
        "title", re.compile("^low.*urgent", re.DOTALL)
    )
    expect(gpu.locator("a.by-job").last).to_have_attribute("title", re.compile("^urgent"))
    expect(row(page, "low")).to_contain_text("evict")
    gpu.locator("a.by-job").last.dispatch_event("click")
    expect(page.get_by_role("heading", name="urgent")).to_be_visible()


def test_a_reservation_is_drawn_ahead_on_its_gpus(page, box):
    repair = {"type": "reservation", "name": "fans", "node_list": "a", "reason": MARKUP}
    box.client.apply([repair | {"from": "50m", "lasts": "1h"}])
    visit(page, box, "timeline?window=1h")

    expect(row(page, "fans")).to_contain_text(f"1{MARKUP}")
    expect(page.locator(".track .reserved")).to_have_text(["fans", "fans"])
    ahead, booked = (
        page.locator(f".track .{c}").first.bounding_box() for c in ("ahead", "reserved")
    )
    assert booked["x"] > ahead["x"] + ahead["width"] / 2
    box.client.delete("reservation", "fans")


def test_a_large_fleets_timeline_is_paged_and_filtered(page, crowded):
    crowded.submit("needle", "train", gpu=8, selector={"rack": "r2"})
    visit(page, crowded, "timeline")

    expect(page.get_by_text("Nodes 1 to 8 of 21")).to_be_visible()
    expect(page.locator(".track")).to_have_count(64)
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".lanes h3 a").nth(2)).to_have_text("node-10")

    page.get_by_placeholder("Node, rack, pool or workload").fill("needle")
    expect(page.locator(".lanes h3 a")).to_have_text(["node-20"])


def test_a_busy_week_is_drawn_with_few_elements_and_still_names_each_job(page, crowded):
    def fill(asked):
        answer = asked.fetch().json()
        step_s = (answer["now"] - answer["from"]) / 500
        like = {"gpus": [*range(8)], "workload": "", "replica": False, "stage": "running"}
        spans = [
            like | {"name": f"job-{n}", "start": start, "end": start + step_s, "cause": ""}
            for n in range(500)
            if (start := answer["from"] + n * step_s)
        ]
        asked.fulfill(json=answer | {"nodes": [n | {"spans": spans} for n in answer["nodes"]]})

    page.route("**/dashboard/timeline*", fill)
    visit(page, crowded, "timeline?window=7d")

    page.locator(".track").first.hover()
    expect(page.locator(".track").first).to_have_attribute("title", re.compile("job-250"))
    assert page.locator(".track *").count() < 1000
    page.unroute_all(behavior="ignoreErrors")


def test_a_jobs_data_leads_to_the_copy_that_it_waits_for(page, crowded):
    corpus = {"type": "dataset", "name": "corpus", "size": "200GiB", "version": MARKUP}
    cache = {"type": "node", "name": "node-3", "cache": "1TiB"}
    crowded.client.apply([corpus | {"sources": [{"location": "s3://corpora/web"}]}, cache])
    crowded.submit("tokenize", "true", data="corpus")
    visit(page, crowded, "workloads/tokenize")

    page.get_by_role("link", name="corpus").click()

    expect(row(page, "s3://corpora/web")).to_contain_text(f"{MARKUP}200 GiB")
    expect(row(page, "node-3")).to_contain_text("fetching")
    page.get_by_placeholder("Data set, node").fill("node-4")
    expect(page.get_by_text("None matches")).to_be_visible()


def test_a_virtual_machine_is_called_one_and_cannot_be_paused(page, crowded):
    """The label stands in for KubeVirt, whose controller would set it."""
    crowded.submit("desktop", "true", gpu=1, labels={VIRTUAL_MACHINE_LABEL: "desktop"})
    visit(page, crowded, "workloads")

    expect(row(page, "desktop")).to_contain_text("virtual machine")
    page.get_by_role("link", name="desktop").click()
    expect(page.get_by_role("heading", name="Virtual machine")).to_be_visible()
    expect(page.locator("main").get_by_role("button")).to_have_text(["Cancel"])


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


@pytest.mark.parametrize("section", ["workloads", "services"])
def test_an_address_takes_owner_and_name_as_commands_do(page, box, section):
    box.client.apply([{"type": "service", "name": "dormant", "run": "true", "replicas": "0..1"}])
    owner = box.client.describe("dormant").owner

    visit(page, box, f"{section}/{owner}/dormant", box.token("bob"))

    expect(page.get_by_role("heading", name="dormant")).to_be_visible()
