import json
import re

from harness.sim import job, nodes, scenario, service, settings


def write_scenario(folder):
    tide = [(0, 1), (1800, 6), (3600, 1)]
    scenario(
        folder,
        nodes(),
        {"type": "price", "name": "list", "price": 2.5, "currency": "EUR"},
        service(folder, "chat", tide, offload="vllm"),
        *(job(f"train-{number}", "2h", offload="torch") for number in range(8)),
        settings(until="1h", costs={"pause": "77ms"}),
    )
    return folder / "scenario.yaml"


def test_the_report_has_the_figures_and_assumptions_of_its_runs_and_needs_nothing_else(live):
    source = write_scenario(live.folder).rename(live.folder / "<b>week.yaml")

    done = live.cli("simulate", source, "--html=report.html", "--compare", "--json")

    assert done.returncode == 0, done.stderr
    page = (live.folder / "report.html").read_text()
    for figures in json.loads(done.stdout).values():
        assert f"{figures['goodput']:.1%} useful" in page
    assert page.count("<svg") == 3
    assert "A pause takes 77 ms" in page
    assert "valued at 2.5 EUR a GPU-hour" in page
    assert "&lt;b&gt;week.yaml" in page
    assert not re.search(r"<script|https?://|src=|url\(", page)


def test_the_report_counts_each_job_of_an_array(live):
    jobs = job("sweep", "1m", array=12, offload="torch"), job("large", "1m", gpus=2)
    scenario(live.folder, nodes(), *jobs, settings(until="10m"))

    live.cli("simulate", "scenario.yaml", "--html=report.html")

    page = (live.folder / "report.html").read_text()
    assert "<dd>13. With Tidelane, 12 of them can offload." in page
    assert "2 GPUs (1 job)" in page


def test_the_report_never_replaces_the_scenario(live):
    source = write_scenario(live.folder)
    before = source.read_text()

    done = live.cli("simulate", source, "--html", source)

    assert (done.returncode, source.read_text()) == (2, before)
    assert "part of the scenario" in done.stderr


def test_a_file_that_follows_html_by_mistake_is_kept(live):
    (live.folder / "cluster.yaml").write_text("type: node")

    done = live.cli("simulate", "--html", "cluster.yaml", write_scenario(live.folder))

    assert (done.returncode, (live.folder / "cluster.yaml").read_text()) == (2, "type: node")
    assert "--html report.html" in done.stderr
