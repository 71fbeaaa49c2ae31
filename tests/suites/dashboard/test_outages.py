"""What an open page makes of a server or a node that goes away and comes back."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.live import Live, until
from harness.visiting import MARKUP, go, row, visit
from tidelane import Client
from tidelane.host.listening import free_port

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two nodes of one GPU, and a server that comes back at the same address."""
    with Live(tmp_path_factory.mktemp("cluster")) as live:
        live.start("server", "server", f"--port={free_port()}")
        for name in "ab":
            live.start(name, "agent", f"--name={name}", "--emulate-gpus=H100:1")
        yield live


@contextmanager
def server_stopped(live, page):
    live.signal("server", signal.SIGTERM)
    live.processes["server"].wait()
    live.kill("server")
    try:
        expect(page.get_by_role("alert")).to_contain_text("does not answer")
        yield
    finally:
        live.start("server")
    expect(page.get_by_text("does not answer")).to_have_count(0)
    page.errors[:] = [error for error in page.errors if "net::ERR_" not in error]


def test_a_gangs_log_has_each_line_once_after_a_cut_and_the_server_stops_quietly(page, box):
    script = f"""for step in 1 2 3 4; do
        until [ -e step-$step ]; do sleep 0.05; done; echo "rank $NODE_RANK step $step {MARKUP}"
    done"""
    lines = [f"rank {rank} step {step} {MARKUP}" for rank in "01" for step in "1234"]
    box.submit("gang", script, gpu=1, nodes=2)
    visit(page, box, "workloads/gang")
    log = page.get_by_label("Log")

    def step(number):
        (box.folder / f"step-{number}").touch()
        for rank in "01":
            expect(log).to_contain_text(f"rank {rank} step {number}")

    with ThreadPoolExecutor() as pool:
        client = box.client
        followed = pool.submit(lambda: b"".join(client.logs("gang", follow=True)))
        waited = pool.submit(client.wait, "gang")
        try:
            step(1)
            step(2)
            with server_stopped(box, page):
                (box.folder / "step-3").touch()
            step(4)
        finally:
            for number in "1234":
                (box.folder / f"step-{number}").touch()

    assert sorted(log.inner_text().splitlines()) == lines
    assert sorted(followed.result().decode().splitlines()) == lines
    assert waited.result().state == "succeeded"
    assert "Traceback" not in box.output("server")
    assert "ERROR" not in box.output("server").upper()


def test_a_restart_keeps_the_hand_overs_and_takes_away_the_complaint_of_a_click(page, box):
    box.sleeper("modest", gpu=1, nodes=2)
    box.sleeper("urgent", gpu=1, nodes=2, priority=1)
    visit(page, box)
    expect(row(page, "modest")).to_contain_text("evict")
    go(page, box, "workloads/urgent")
    pause = page.get_by_role("button", name="Pause")
    pause.wait_for()

    with server_stopped(box, page):
        pause.click()
        expect(page.get_by_role("alert")).to_have_count(2)

    expect(page.get_by_role("alert")).to_have_count(0)
    go(page, box, "")
    expect(row(page, "modest")).to_contain_text("evict")
    until(lambda: all(node.state == "ready" for node in box.client.nodes()))


def test_a_silent_node_shows_that_it_is_drained_and_undraining_it_spares_its_job(page, box):
    box.sleeper("train", gpu=1)
    [node] = box.client.describe("train").gpus
    box.kill(node)
    try:
        box.reaches("train", "lost")
        visit(page, box, f"fleet/{node}")
        page.get_by_role("button", name="Drain").click()
        page.get_by_role("dialog").get_by_role("button", name="Drain").click()

        expect(page.locator(".row .badge")).to_contain_text(["silent", "drained"])
        page.get_by_role("button", name="Undrain").click()
        expect(page.get_by_role("button", name="Drain", exact=True)).to_be_visible()
    finally:
        box.start(node)

    assert box.reaches("train", "running").restarts == 0


def test_drain_says_what_would_be_lost_and_takes_a_reason_and_a_deadline(page, box):
    box.sleeper("precious", gpu=1, nodes=2, preemption="never", max_duration="30m")
    visit(page, box, "fleet/a")
    dialog = page.get_by_role("dialog")

    page.get_by_role("button", name="Drain").click()
    expect(dialog).to_contain_text("lose the work since their last checkpoint")
    expect(row(dialog, "precious")).to_contain_text('it says "preemption: never"')
    dialog.get_by_role("button", name="Keep it open").click()
    assert not box.client.nodes()[0].drained

    page.get_by_role("button", name="Drain").click()
    dialog.get_by_label("Reason").fill(MARKUP)
    dialog.get_by_label("Stop its work").select_option("In an hour")
    expect(row(dialog, "precious")).to_contain_text("Reaches its time limit first")
    dialog.get_by_role("button", name="Drain").click()

    try:
        expect(page.locator(".note")).to_contain_text(f"Drained: {MARKUP}. Its work has until")
        assert box.client.describe("precious").state == "running"
        go(page, box, "fleet")
        expect(row(page, "draining")).to_contain_text(MARKUP)
    finally:
        box.client.undrain("a")


def test_a_node_that_fails_a_health_check_is_listed_with_what_the_check_said(page, box):
    check = f"echo '{MARKUP}'; exit 1"
    box.client.apply([{"type": "healthcheck", "name": "ecc", "run": check}])
    visit(page, box)

    try:
        page.get_by_role("link", name="2 nodes closed").click()
        expect(row(page, "fails a health check")).to_contain_text([MARKUP] * 2)
        page.get_by_role("link", name="a", exact=True).click()
        expect(page.locator(".note")).to_contain_text("ecc")
    finally:
        box.client.delete("healthcheck", "ecc")
    expect(page.locator(".note")).to_have_count(0)


def test_an_admin_reopens_a_node_that_was_closed_for_failing_jobs(page, box):
    tokens = [box.token(user) for user in ("ada", "bob", "cy")]
    for token in tokens * 2:
        if box.client.nodes()[0].state == "ready":
            member = Client(box.access["url"], token)
            member.wait(member.submit({"name": "fails", "run": "exit 1", "node_list": ["a"]}).id)
    visit(page, box, "fleet/a", tokens[0])
    expect(page.locator(".note")).to_contain_text("5 jobs of 3 users failed on it in a row")
    expect(page.get_by_role("button", name="Reopen")).to_have_count(0)

    visit(page, box, "fleet/a")
    page.get_by_role("button", name="Reopen").click()

    expect(page.locator(".note")).to_have_count(0)
    assert box.client.nodes()[0].state == "ready"
