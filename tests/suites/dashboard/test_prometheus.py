import json
import math
import re
import shutil
import subprocess
import time
from pathlib import Path
from urllib.parse import urlencode

import pytest

from harness.live import Live, until
from tidelane.host.listening import free_port

ROOT = Path(__file__).parents[3]
SHIPPED = ROOT / "deploy/monitoring"
SPECS = [
    {"type": "node", "name": "a", "idle_watts": 400, "busy_watts": 1500},
    {"type": "queue", "name": "research", "guarantee": 1, "limit": 4},
    {"type": "price", "name": "list", "price": 3},
    {"type": "budget", "name": "lab", "gpu_hours": 100},
    {"type": "pool", "name": "own", "provider": "hosts"},
]


def promtool(*arguments, input=None):
    done = subprocess.run(["promtool", *arguments], input=input, capture_output=True, check=False)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


class Scraped(Live):
    """A cluster, and a Prometheus with the shipped configuration at a quicker pace."""

    def start_prometheus(self):
        folder = shutil.copytree(SHIPPED, self.folder / "monitoring")
        made = self.cli("token", "create", "--user=prometheus", "--role=viewer", "--expires=never")
        (folder / "token").write_text(made.stdout)
        config = folder / "prometheus.yaml"
        target = self.access["url"].removeprefix("http://")
        config.write_text(config.read_text().replace("127.0.0.1:7420", target).replace("15s", "1s"))
        self.address = f"127.0.0.1:{free_port()}"
        flags = [f"--config.file={config}", f"--web.listen-address={self.address}"]
        self.processes["prometheus"] = subprocess.Popen(
            ["prometheus", *flags, f"--storage.tsdb.path={folder / 'data'}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def query(self, expression):
        """Its values, less those that are not numbers."""
        url = f"http://{self.address}/api/v1/query?{urlencode({'query': expression})}"
        try:
            status, body = self.http(url, token="")
        except OSError:
            return []
        assert status in (200, 503), body
        series = json.loads(body)["data"]["result"] if status == 200 else []
        return [value for each in series if not math.isnan(value := float(each["value"][1]))]

    def scrape(self):
        return self.http(f"{self.access['url']}/metrics")[1]


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """After a pause, an eviction and some requests, with one job still waiting."""
    with Scraped(tmp_path_factory.mktemp("scraped")) as live:
        live.up().start_prometheus()
        live.client.apply(SPECS)
        live.sleeper("tune", gpu=1, gpu_memory="30GiB", queue="research")
        live.sleeper("low", gpu=1, gpu_memory="70GiB")
        url = live.serve(gpu=1, gpu_memory="40GiB")
        points = [(time.time() - 300 * back, 4 + back % 3) for back in range(300)]
        seed = json.dumps({"points": points}).encode()
        assert live.http(f"{live.access['url']}/api/v1/workloads/echo/history", seed)[0] == 204
        until(lambda: live.query("tidelane_gateway_requests_total"), within=60)
        assert [live.http(url)[0] for _ in range(5)] == [200] * 5
        live.sleeper("high", gpu=1, gpu_memory="70GiB", priority=1)
        yield live


def test_prometheus_sees_what_happened(busy):
    expected = {
        'up{job="tidelane"}': [1],
        "sum(tidelane_gateway_requests_total) >= bool 5": [1],
        'tidelane_handover_seconds_count{rung="evict"}': [1],
        'tidelane_handover_seconds_count{rung="pause"} > bool 0': [1],
        "tidelane_lost_work_gpu_seconds_total > bool 0": [1],
        'tidelane_queue_waiting_jobs{queue="default"}': [1],
        'tidelane_queue_used_gpus{queue="research"}': [1],
        "round(sum(tidelane_gpus), 0.001)": [2],
        "round(3600 * sum(tidelane_cost_per_second))": [6],
        'tidelane_power_watts{source="declared"}': [1500],
        "tidelane_gpu_allocated_seconds_total > bool on() sum(tidelane_gpu_useful_seconds_total)": [
            1
        ],
    }
    for expression, values in expected.items():
        until(lambda e=expression, v=values: busy.query(e) == v)


@pytest.mark.parametrize("name", ["fleet", "work"])
def test_every_query_of_a_grafana_dashboard_returns_data(busy, name):
    panels = json.loads((SHIPPED / f"grafana-{name}.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", t["expr"]) for panel in panels for t in panel["targets"]]
    deadline = time.monotonic() + 30

    while queries and time.monotonic() < deadline:
        queries = [query for query in queries if not busy.query(query)]
        time.sleep(0.1)

    assert panels
    assert queries == []


def test_the_metrics_follow_prometheuss_rules(busy):
    promtool("check", "metrics", input=busy.scrape())


def test_the_rules_use_metrics_that_exist_and_the_docs_name_every_one(busy):
    scrape = busy.scrape().decode()
    names = set(re.findall(r"^# TYPE tidelane_(?!process_)(\w+)", scrape, re.MULTILINE))
    used = re.findall(
        r"(?<![:\w])tidelane_(\w+?)(?:_bucket)?\b", (SHIPPED / "rules.yaml").read_text()
    )
    documented = re.findall(r"`(\w+)", (ROOT / "docs/monitoring.md").read_text())

    assert set(used) - names == set()
    assert names - set(documented) == set()


def test_the_rules_pass_their_unit_tests():
    promtool("test", "rules", Path(__file__).with_name("rule_tests.yaml"))
