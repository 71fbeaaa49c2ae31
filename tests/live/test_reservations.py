"""Maintenance and drains with real processes."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from harness.live import until


def test_maintenance_moves_a_replica_without_losing_a_request_and_outlasts_a_restart(live):
    live.up()
    url = live.serve(gpu=1)
    live.submit("saves", "trap 'echo saved; exit 1' TERM; echo up; sleep 600 & wait", gpu=1)
    until(lambda: live.log("saves"))
    live.start("b", "agent", "--name=b", "--emulate-gpus=H100:2")
    (live.folder / "repair.yaml").write_text(
        "type: reservation\nname: repair\nnode_list: a\nfrom: 1s\nlasts: 1h\nreason: new fans\n"
    )
    done = Event()

    def call():
        statuses = set()
        for _ in range(3000):
            statuses.add(live.http(url)[0])
            if done.wait(0.02):
                break
        return statuses

    def listed():
        return json.loads(live.http(f"{live.access['url']}/api/v1/reservations")[1])[0]

    refused = live.cli("apply", "-f", "repair.yaml", env={"TIDELANE_TOKEN": live.token("bob")})
    assert "only an admin" in refused.stderr
    with ThreadPoolExecutor() as pool:
        statuses = pool.submit(call)
        live.cli("apply", "-f", "repair.yaml")
        until(lambda: listed()["state"] == "active" and not listed()["to_leave"])
        done.set()
    assert statuses.result() == {200}
    until(lambda: live.log("saves").split() == ["up", "saved", "up"])

    before = listed()
    live.kill("server")
    live.start("server")
    assert listed() == before
    assert "maintenance repair (new fans)" in live.cli("nodes").stdout
    assert "new fans" in live.cli("reservations").stdout
    assert live.client.specs("reservation")[0]["from"] == "1s"

    live.client.delete("reservation", "repair")
    assert "maintenance" not in live.client.nodes()[0].reason


def test_drain_says_what_it_would_lose_and_keeps_its_reason_and_deadline(box):
    box.sleeper("pinned", gpu=1, preemption="never")

    tried = box.cli("drain", "a", "--dry-run").stdout
    assert "pinned" in tried
    assert "preemption: never" in tried
    assert not box.client.nodes()[0].drained
    assert box.http(f"{box.access['url']}/api/v1/nodes/a/drain?deadline=soon", b"")[0] == 422

    assert "will be empty by" in box.cli("drain", "a", "--reason=bad fan", "--deadline=1h").stdout
    assert box.client.nodes()[0].reason == "drained: bad fan"
    assert "has to leave within 59m" in box.client.why("pinned").reason

    box.client.drain("a")
    box.reaches("pinned", "pending")
    box.client.undrain("a")
    box.reaches("pinned", "running")
