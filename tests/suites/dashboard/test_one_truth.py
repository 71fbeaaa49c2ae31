"""Every page, command and metric says the same of one GPU or workload."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.live import until
from harness.visiting import go, row, visit

expect = pytest.importorskip("playwright.sync_api").expect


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


def test_a_double_click_on_pause_leaves_the_job_paused(page, box):
    box.sleeper("train", gpu=1)
    visit(page, box, "workloads/train")
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("button", name="Resume")).to_be_visible()

    with page.expect_request(re.compile("/(pause|resume|workloads/train)$")) as next_call:
        page.get_by_role("button", name="Resume").dispatch_event("click", {"detail": 2})

    assert next_call.value.method == "GET"
    assert box.client.describe("train").state == "paused"


def test_a_service_that_exits_at_once_says_when_it_is_tried_again(page, box):
    box.client.apply([{"type": "service", "name": "broken", "run": "exit 3", "gpu": 1}])
    visit(page, box, "workloads/broken")

    expect(page.locator(".reason")).to_have_text(
        re.compile(r"^Replica \d exited with code 3; retrying in \ds$")
    )


def test_only_its_owner_sees_the_program_of_a_job_that_could_not_launch(page, box):
    job = box.submit("quiet", ["/srv/merger/buy-acme", "--now"])
    visit(page, box, f"workloads/{job.id}", box.token("bob"))

    expect(row(page, "failed").first).to_contain_text("could not launch: its program: No such file")
    assert not re.search("merger|acme", page.locator("main").inner_text())
    assert "/srv/merger/buy-acme: No such file" in box.client.describe(job.id).reason


def test_enter_on_the_same_search_asks_again(page, box):
    visit(page, box)
    search = page.get_by_label("Search", exact=True)
    search.fill("latecomer")
    search.press("Enter")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    box.submit("latecomer", "sleep 600")

    search.press("Enter")

    expect(row(page, "latecomer")).to_be_visible(timeout=20_000)  # By itself it asks after 30 s.


def test_the_next_page_of_workloads_opens_at_its_top(page, box):
    box.submit("sweep", "true", array=101, after=[box.submit("first", "sleep 600").id])
    visit(page, box, "workloads")

    page.get_by_role("link", name="Older").click()

    expect(page.get_by_text("Page 2")).to_be_attached()
    expect(page.get_by_role("heading", name="Workloads")).to_be_in_viewport()


def test_a_bare_word_finds_a_state_and_a_job_that_has_ended(page, box):
    box.client.wait(box.submit("bygone", "true").id)

    visit(page, box, "search?q=idle")
    expect(page.locator("td .key")).to_have_text(["Idle"] * 2)
    go(page, box, "search?q=bygone")
    expect(row(page, "bygone")).to_contain_text("succeeded")


def test_a_queue_says_that_its_budget_holds_it_and_counts_all_that_waits(page, box):
    queue = {"type": "queue", "name": "lab", "guarantee": 2}
    budget = {"type": "budget", "name": "grant", "queue": "lab", "gpu_hours": 0, "action": "hold"}
    box.client.apply([queue, budget])
    until(lambda: "exhausted" in fetch(box, "/api/v1/budgets"))
    first = box.submit("first", "sleep 600", gpu=2, queue="lab")
    box.submit("second", "true", queue="lab", after=[first.id])
    visit(page, box, "queues")

    expect(row(page, "lab")).to_contain_text("Held: budget grant is spent until")
    row(page, "lab").get_by_role("link", name="2", exact=True).click()
    expect(page.locator("tbody .name")).to_have_count(2)

    go(page, box, "cost")
    resets = json.loads(fetch(box, "/api/v1/budgets"))[0]["period_end"][:10]
    expect(row(page, "grant")).to_contain_text(f"month{resets} UTC")


def test_cost_gives_its_dates_and_zone_and_can_count_days_as_the_command_does(page, box):
    far_away = {"timezoneId": "Pacific/Kiritimati"}
    page.context.new_cdp_session(page).send("Emulation.setTimezoneOverride", far_away)
    visit(page, box, "cost?period=today")

    expect(
        page.get_by_text(re.compile(r"From \S+ 00:00 to .*, Pacific/Kiritimati"))
    ).to_be_visible()
    page.get_by_role("link", name="UTC").click()
    expect(page.get_by_text(re.compile(r"From \S+ 00:00 to .*, UTC"))).to_be_visible()


def test_the_figures_of_cost_add_up_to_the_cent_with_tiers_and_cpu(page, box):
    prices = {"base": {"price": 9e6, "cpu": 1e6}, "cheap": {"price": 4e6, "tier": "offline"}}
    box.client.apply([{"type": "price", "name": name, **price} for name, price in prices.items()])
    box.sleeper("train", gpu=1, cpu=0.5)
    until(lambda: json.loads(fetch(box, "/api/v1/reports/cost"))["billed"] > 1000)
    visit(page, box, "cost?by=resource")

    def amount(title):
        figure = page.locator(".figure", has=page.get_by_role("heading", name=title))
        text = figure.locator("strong").inner_text()
        assert re.fullmatch(r"\$[\d,]+\.\d\d", text)
        return float(re.sub("[$,]", "", text))

    expect(page.get_by_text("work paid less than its use cost")).to_be_visible()
    parts = amount("Billed to work") + amount("Idle") + amount("Tier prices")
    assert amount("Total") == pytest.approx(parts, abs=0.001)
    expect(page.get_by_role("columnheader", name="Core-hours")).to_be_visible()
    expect(page.get_by_role("cell", name="CPU", exact=True)).to_be_visible()


def test_a_job_without_gpus_has_its_node_under_runs_on_and_jobs_are_listed_apart(page, box):
    box.sleeper("prepare")
    box.client.apply([{"type": "service", "name": "dormant", "run": "true", "replicas": "0..1"}])
    visit(page, box, "workloads")
    expect(page.locator("tbody .name")).to_have_text(["dormant", "prepare"])

    page.get_by_role("link", name="Jobs").click()

    expect(page.locator("tbody .name")).to_have_text(["prepare"])
    cells = zip(
        page.locator("th").all_inner_texts(), page.locator("td").all_inner_texts(), strict=True
    )
    assert [head for head, cell in cells if cell == "a"] == ["Runs on"]
    assert re.search(r"prepare .* running +none, on a ", box.cli("ps").stdout)
