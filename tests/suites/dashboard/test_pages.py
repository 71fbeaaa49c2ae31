import csv
import re
import sys

import pytest

from harness import crowd
from harness.live import until
from harness.sim import job, nodes, scenario, service, settings
from tidelane.host.listening import free_port

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=console.error(1)><b>bold</b>"


def visit(page, live, place="", token=None):
    page.goto(f"{live.access['url']}/#token={token or live.access['token']}")
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    page.goto(f"{live.access['url']}/#/{place}")


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def test_a_wrong_token_is_explained_and_a_right_one_signs_in_until_signing_out(page, box):
    page.goto(box.access["url"])
    page.get_by_label("Token").fill("tl_wrong")
    with page.expect_console_message(lambda line: "status of 401" in line.text):
        page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not known to this server")
    assert "status of 401" in page.errors.pop()

    page.get_by_label("Token").fill(box.token("ada"))
    page.keyboard.press("Enter")
    expect(page.get_by_text("ada · member")).to_be_visible()

    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()


def test_the_printed_link_signs_in_and_leaves_no_token_in_the_address(page, box):
    page.goto(box.cli("dashboard").stdout.strip())

    expect(page.get_by_text("2 GPUs on 1 node")).to_be_visible()
    assert "token" not in page.url


def test_hand_overs_show_as_they_happen(page, box):
    box.sleeper("tune", gpu=1, gpu_memory="30GiB")
    box.sleeper("pretrain", gpu=1, gpu_memory="70GiB")
    url = box.serve(gpu=1, gpu_memory="40GiB")
    visit(page, box)

    assert box.http(url)[0] == 200
    expect(row(page, "tune")).to_contain_text("pause")
    box.serve("second", gpu=1, gpu_memory="60GiB")
    expect(row(page, "pretrain")).to_contain_text("evict")

    expect(page.locator(".chart .band.training")).to_be_visible()
    page.get_by_role("link", name="Fleet").click()
    expect(page.get_by_role("link", name=re.compile("a: ready.*1 shared"))).to_be_visible()


def test_a_researcher_reads_why_a_job_waits_and_sees_it_start_when_the_other_is_cancelled(
    page, box
):
    box.sleeper("hog", gpu=2)
    box.submit("patient", "sleep 600", gpu=1)
    visit(page, box, "workloads?show=waiting")

    page.get_by_role("link", name="patient").click()
    expect(page.get_by_role("heading", name="Why it waits")).to_be_visible()
    expect(page.locator(".reason")).to_contain_text(box.client.why("patient").reason[1:20])

    page.get_by_role("link", name="Workloads").click()
    page.get_by_role("link", name="hog").click()
    page.get_by_role("button", name="Cancel").click()
    expect(row(page, "cancelled by")).to_be_visible()
    page.go_back()
    expect(row(page, "patient")).to_contain_text("running")


def test_a_job_is_paused_and_resumed(page, box):
    box.sleeper("train", gpu=1)
    visit(page, box, "workloads/train")

    page.get_by_role("button", name="Pause").click()
    box.reaches("train", "paused")
    page.get_by_role("button", name="Resume").click()

    assert box.reaches("train", "running")


def test_an_admin_drains_a_node_and_brings_it_back(page, box):
    visit(page, box, "fleet/a")

    page.get_by_role("button", name="Drain").click()
    page.get_by_role("dialog").get_by_role("button", name="Drain").click()
    expect(page.get_by_role("button", name="Undrain")).to_be_visible()
    box.submit("train", "sleep 600", gpu=1)
    assert box.client.describe("train").state == "pending"
    page.get_by_role("button", name="Undrain").click()

    assert box.reaches("train", "running")


def test_a_job_with_a_port_opens_signed_in(page, box):
    (box.folder / "index.html").write_text('<link rel="icon" href="data:,"><h1>Notebook</h1>')
    serve = f"exec {sys.executable} -u -m http.server --bind 127.0.0.1 $PORT"
    box.submit("notebook", serve, port=free_port())
    until(lambda: "Serving" in box.log("notebook"))
    visit(page, box, "workloads/notebook")

    page.get_by_role("button", name="Open").click()

    expect(page.get_by_role("heading", name="Notebook", exact=True)).to_be_visible()


def test_the_statement_is_saved_as_it_is_grouped(page, box):
    box.sleeper("train", gpu=1)
    visit(page, box, "cost?by=user")

    with page.expect_download() as saving:
        page.get_by_role("button", name="Download CSV").click()

    with saving.value.path().open(encoding="utf-8-sig") as file:
        assert box.client.describe("train").owner in {line["user"] for line in csv.DictReader(file)}


def test_a_queue_leads_to_the_jobs_that_it_counts(page, box):
    queues = [{"name": "lab"}, {"name": "vision", "parent": "lab"}]
    box.client.apply([{"type": "queue", **queue} for queue in queues])
    box.sleeper("hog", gpu=2)
    box.submit("lab-notes", "true", gpu=2)
    box.submit("detector", "true", gpu=2, queue="vision", priority=-1)
    visit(page, box, "queues")

    row(page, "lab").get_by_role("link", name="1").click()

    expect(page.locator("tbody .name")).to_have_text(["detector"])


def test_a_queue_shows_its_cpu_and_memory_quota(page, box):
    quotas = {"guarantee": {"memory": "2GiB"}, "limit": {"cpu": 1}}
    box.client.apply([{"type": "queue", "name": "lab", **quotas}])
    box.sleeper("hog", queue="lab", cpu=1, memory="512MiB")

    visit(page, box, "queues")

    expect(row(page, "memory")).to_contain_text("0.5 GiB2 GiB")
    expect(row(page, "cpu")).to_contain_text("At its limit")


def test_a_log_is_followed_from_near_its_end(page, box):
    script = r"seq 100000; until [ -e go ]; do sleep 0.05; done; printf '1%%\r\033[1mdone\033[0m\n'"
    box.submit("talker", script)
    until(lambda: "100000" in box.log("talker"))
    visit(page, box, "workloads/talker")
    log = page.get_by_label("Log")
    expect(log).to_contain_text("has the earlier lines")
    expect(log).to_contain_text("100000")

    (box.folder / "go").touch()

    expect(log).to_contain_text("100000 done")


def test_markup_in_logs_specs_labels_and_addresses_stays_text(page, box):
    box.client.apply([{"type": "node", "name": "a", "labels": {"site": MARKUP, "rack": MARKUP}}])
    box.submit("marked", ["echo", MARKUP], labels={"note": MARKUP})
    visit(page, box)

    for place in ("workloads/marked", "fleet", "fleet/a", f'search?q="{MARKUP}"'):
        page.goto(f"{box.access['url']}/#/{place}")
        page.reload()
        expect(page.get_by_text(MARKUP).first).to_be_visible()
        assert page.locator("main img, main b:text('bold')").count() == 0
    box.client.delete("node", "a")


def test_search_and_sections_work_by_keyboard(page, box):
    box.sleeper("needle", gpu=1)
    visit(page, box)

    page.keyboard.press("/")
    page.keyboard.type("needle")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="needle").press("Enter")
    expect(page.get_by_role("heading", name="needle")).to_be_visible()

    page.keyboard.press("1")
    page.locator(".chart").press("ArrowLeft")
    expect(page.locator(".reading")).to_contain_text("Training")


@pytest.mark.parametrize("role", ["viewer", "member"])
def test_others_see_a_job_but_not_its_log_or_its_buttons(page, box, role):
    box.sleeper("private", gpu=1)
    visit(page, box, f"workloads/{box.client.describe('private').id}", box.token("bob", role))

    expect(page.get_by_text("and admins can read it")).to_be_visible()
    assert page.locator("main button").count() == 0
    page.get_by_role("link", name="a", exact=True).click()
    expect(page.get_by_role("heading", name="Host")).to_be_visible()
    assert page.locator("main button").count() == 0


def test_dark_follows_the_system_until_the_reader_chooses(page, box):
    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0])

    page.emulate_media(color_scheme="dark")
    visit(page, box)
    assert brightness() < 50

    page.keyboard.press("t")
    page.reload()
    assert brightness() > 200


def test_an_empty_server_says_what_to_do_on_every_page_and_an_outage_shows(page, live):
    live.start("server", "server", "--port=0")
    asked = set()
    page.on("request", lambda request: asked.add(request.url.split("/")[2]))
    visit(page, live)

    for section, advice in {
        "Fleet": "tidelane agent",
        "Workloads": "tidelane run",
        "Queues": "type: queue",
        "Cost": "No budget",
        "Overview": "No node has joined yet",
    }.items():
        page.get_by_role("link", name=section).click()
        expect(page.get_by_text(advice)).to_be_visible()
    assert (asked, page.errors) == ({live.access["url"].split("/")[2]}, [])

    live.kill("server")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.goto("about:blank")
    page.errors[:] = [error for error in page.errors if "net::ERR_" not in error]


def test_the_report_of_a_simulation_draws_from_its_one_file(page, live):
    chat = service(live.folder, "chat", [(0, 1), (1800, 6), (3600, 1)])
    scenario(live.folder, nodes(), chat, job("train", "2h", gpus=4), settings(until="1h"))
    live.cli("simulate", "scenario.yaml", "--html=report.html")
    asked = []
    page.on("request", lambda request: asked.append(request.url))

    page.goto((live.folder / "report.html").as_uri())

    expect(page.locator(".band.serving:visible")).to_have_count(3)
    assert asked == [page.url]


def test_the_map_of_a_large_fleet_draws_every_gpu_and_leads_to_racks_and_nodes(page, live):
    live.start("server", "server", "--port=0")
    crowd.join(live, 70)
    live.submit("train", "train", gpu=8, selector={"rack": "r4"})
    visit(page, live, "fleet")

    def cells(use):
        paths = page.locator(f".units path.{use}").all()
        return sum(path.get_attribute("d").count("M") for path in paths)

    expect(page.locator(".unit")).to_have_count(70)
    until(lambda: (cells("training"), cells("idle")) == (8, 552))
    page.get_by_title("8 training").click()
    expect(row(page, "running")).to_contain_text("train")
    page.go_back()
    page.get_by_title("Rack r4").click()
    expect(page.locator("a.node")).to_have_count(10)
