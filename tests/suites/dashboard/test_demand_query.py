import json
import subprocess
import time

from harness.live import until
from tidelane.host.listening import free_port


def start_prometheus(live):
    """With two hours of a gauge that stood at 12, loaded as a backfill is."""
    now, data = int(time.time()), live.folder / "data"
    samples = "".join(f"busy 12 {time_s}\n" for time_s in range(now - 7200, now, 60))
    (live.folder / "samples").write_text(f"# TYPE busy gauge\n{samples}# EOF\n")
    load = ["promtool", "tsdb", "create-blocks-from", "openmetrics", live.folder / "samples", data]
    subprocess.run(load, check=True, capture_output=True)
    (live.folder / "empty.yaml").write_text("")
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={live.folder / 'empty.yaml'}", f"--web.listen-address={address}"]
    live.processes["prometheus"] = subprocess.Popen(
        ["prometheus", *flags, f"--storage.tsdb.path={data}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    return f"http://{address}"


def test_demand_and_its_history_come_from_prometheus_and_an_outage_sheds_nothing(live):
    live.start(
        "server", "server", "--port=0", env={"TIDELANE_PROMETHEUS_URL": start_prometheus(live)}
    )
    fields = {"replicas": "0..8", "concurrency": 4, "demand_query": "busy"}
    live.client.apply([{"type": "service", "name": "chat", "run": "true", **fields}])

    def view():
        return json.loads(live.http(f"{live.access['url']}/api/v1/workloads/chat/forecast")[1])

    until(lambda: view()["leads"][0]["replicas"] == 3, within=60)
    assert live.cli("forecast", "chat", "--seed-query=busy").returncode == 0
    assert len(view()["history"]) >= 22
    assert "parse error" in live.cli("forecast", "chat", "--seed-query=busy(").stderr

    live.kill("prometheus")
    until(lambda: view()["trouble"])
    assert view()["demand"] == 3
