import json
import math
from datetime import UTC, datetime, timedelta

import pytest

from harness.live import until
from harness.sites import TwoSites


def answer_of(live, *arguments):
    done = live.cli(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def forecast_of(live, name):
    return json.loads(live.http(f"{live.access['url']}/api/v1/workloads/{name}/forecast")[1])


def test_a_seeded_history_is_followed_and_outlives_the_server(live):
    live.start("server", "server", "--port=0")
    live.client.apply([{"type": "service", "name": "chat", "run": "true", "replicas": "0..20"}])
    assert forecast_of(live, "chat")["track_record"] is None
    rows = (f"{h * 3600},{10 - 9 * math.cos(h * math.tau / 24):.2f}\n" for h in range(73))
    (live.folder / "days.csv").write_text("time_s,requests\n" + "".join(rows))

    shown = live.cli("forecast", "chat", "--seed=days.csv", "--peak-replicas=10")
    live.kill("server")
    live.start("server")

    assert "follows the forecast" in shown.stdout, shown.stderr
    view = forecast_of(live, "chat")
    assert max(point["expected"] for point in view["prediction"]) == pytest.approx(10, abs=1)
    assert view["track_record"]["loss"] < view["track_record"]["loss_of_last_value"]


def test_a_snapshot_plays_a_schedule_at_its_time_in_the_last_day(live):
    live.start("server", "server", "--port=0")
    at = datetime.now(UTC) - timedelta(hours=12)
    launch = {"at": f"{at:%Y-%m-%d %H:%M}", "lasts": "1h", "replicas": 3}
    chat = {"type": "service", "name": "chat", "run": "true", "gpu": 1, "replicas": "0..4"}
    live.client.apply([{**chat, "schedule": [launch]}])
    (live.folder / "node.yaml").write_text("{type: node, name: dgx, gpu: 'H100:8'}")

    answer_of(live, "simulate", "--live", "node.yaml", "--events=events.jsonl")

    events = map(json.loads, (live.folder / "events.jsonl").read_text().splitlines())
    ready_h = [event["time_s"] / 3600 for event in events if event["event"] == "ready"]
    assert ready_h == pytest.approx([13] * 3, abs=0.5)  # The day follows an hour of warm-up.


def test_a_killed_site_is_stood_in_for_and_the_run_replays(live):
    recording = live.folder / "steps.jsonl"
    live.start("server", "server", "--port=0", env={"TIDELANE_RECORD": str(recording)})
    with TwoSites(live) as sites:
        sites.kill_the_busy_one()
        until(lambda: sites.answers_since_the_kill() > 10)
        live.reaches("train", "pending")
        assert live.client.describe("chat").gpus[sites.survivor]
        verdict = answer_of(live, "simulate", "--live", f"--lose-site={sites.survivor}")
        assert verdict["outages"][0]["survived"] is False

        live.start(sites.killed)
        live.reaches("train", "running", within=60)

    live.kill("server")
    replayed = answer_of(live, "simulate", "--replay", recording)
    assert replayed["changes"] > 20
    assert replayed["differs_at_line"] is None
