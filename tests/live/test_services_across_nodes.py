"""Replicas that span two nodes, with a program whose members need each other."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.cards import Cards
from harness.live import Live, is_gone, until

SHARDED = [sys.executable, str(Path(__file__).parents[1] / "harness" / "sharded_server.py")]


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("gangs")) as live:
        live.up().start("b", "agent", "--name=b", "--emulate-gpus=H100:2")
        live.client.apply([{"type": "node", "name": name, "memory": "1TiB"} for name in "ab"])
        yield live


@pytest.fixture
def box(_cluster):
    yield _cluster
    for workload in _cluster.client.workloads():
        _cluster.client.cancel(workload.id)
    until(lambda: not _cluster.client.workloads())


def serve(box, **fields):
    return box.serve("giant", **{"run": SHARDED, "gpu": 2, "nodes": 2, **fields})


def ask(box, url):
    status, answer = box.http(f"{url}/v1/models")
    assert status == 200, answer
    return json.loads(answer)


def stages(box):
    return [allocation.stage for allocation in box.client.describe("giant").allocations]


@contextmanager
def request_in_hand(box, url):
    """It reaches the follower only when the block ends."""
    (hold := box.folder / "hold").touch()
    with ThreadPoolExecutor() as pool:
        request = pool.submit(box.http, f"{url}/v1/slow?hold={hold}")
        try:
            until(lambda: "holding" in box.log("giant"))
            yield request
        finally:
            hold.unlink()


def await_orders(box, node):
    """An agent takes its orders as a whole, so one that starts a new job has seen all earlier."""
    box.client.apply([{"type": "node", "name": node, "memory": "1TiB", "labels": {"is": node}}])
    job = box.submit("marker", "true", selector={"is": node})
    box.reaches(job.id, "succeeded")


def test_each_replica_has_a_rendezvous_of_its_own_and_counts_once(box):
    url = serve(box, gpu=1, replicas=2, ready=2)

    answer, service = ask(box, url), box.client.describe("giant")

    leader, follower = answer["leader"], answer["follower"]
    assert (leader["NODE_RANK"], follower["NODE_RANK"], follower["PET_NODE_RANK"]) == (
        "0",
        "1",
        "1",
    )
    assert {leader["TIDELANE_NODE"], follower["TIDELANE_NODE"]} == {"a", "b"}
    assert (service.ready, service.gpus) == (2, {"a": [0, 1], "b": [0, 1]})
    assert [(a.rank, a.member) for a in service.allocations] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    until(lambda: box.log("giant").count("member") == 4)
    assert box.cli("logs", "giant", "--rank=1").stdout == "member 0 of 1\nmember 1 of 1\n"


def test_the_follower_outlives_the_requests_of_a_replica_that_stops(box):
    url = serve(box)
    follower = ask(box, url)["follower"]

    with request_in_hand(box, url) as request:
        box.client.cancel("giant")
        await_orders(box, follower["TIDELANE_NODE"])

    assert request.result()[0] == 200
    until(lambda: is_gone(follower["pid"]))


def test_a_follower_stops_by_itself_if_no_word_of_its_leader_comes(box):
    url = serve(box, drain_timeout="2s")
    follower = ask(box, url)["follower"]

    with request_in_hand(box, url):
        box.client.cancel("giant")
        await_orders(box, follower["TIDELANE_NODE"])
        box.signal("server", signal.SIGSTOP)
        try:
            until(lambda: is_gone(follower["pid"]))
        finally:
            box.signal("server", signal.SIGCONT)


@pytest.mark.parametrize("member", ["leader", "follower"])
def test_a_replica_fails_as_one_and_waits_for_no_request(box, member):
    url = serve(box)
    first = ask(box, url)

    with request_in_hand(box, url):
        os.kill(first[member]["pid"], signal.SIGKILL)
        until(lambda: is_gone(first["leader"]["pid"]) and is_gone(first["follower"]["pid"]))

    until(lambda: stages(box) == ["running", "running"])
    assert ask(box, url)["follower"]["pid"] != first["follower"]["pid"]


def test_a_replica_finishes_its_requests_sleeps_and_wakes_as_one(box):
    url = serve(box, offload="vllm")
    follower = ask(box, url)["follower"]

    with request_in_hand(box, url) as request:
        box.serve("urgent", ready=0, gpu=2, priority=9, deadline="5m")
        until(lambda: stages(box) == ["offloading", "offloading"])
    until(lambda: stages(box) == ["offloaded", "offloaded"])
    box.client.cancel("urgent")
    until(lambda: stages(box) == ["running", "running"])

    assert json.loads(request.result()[1])["follower"]["orders"] == []
    assert ask(box, url)["follower"] == follower | {"orders": ["/sleep?level=1", "/wake_up"]}


def test_a_replica_wakes_only_when_every_node_has_its_memory_free(tmp_path):
    with Live(tmp_path) as box:
        box.start("server", "server", "--port=0")
        box.start("gateway", "gateway", "--port=0", wait=False)
        cards = {}
        for name in "ab":
            (tmp_path / name).mkdir()
            cards[name] = Cards(tmp_path / name, {"mib": 24576})
            box.start(name, "agent", f"--name={name}", env=cards[name].env)
        box.client.apply([{"type": "node", "name": name, "memory": "1TiB"} for name in "ab"])
        url = serve(box, gpu=1, offload="vllm")
        answer = ask(box, url)
        box.serve("urgent", gpu=1, priority=9, deadline="5m")
        # The driver shows too little free and no process that holds it, so the core is not told.
        slow_card = cards[answer["follower"]["TIDELANE_NODE"]]
        slow_card.change(0, mib=4096)

        box.client.cancel("urgent")
        until(lambda: stages(box) == ["restoring", "restoring"])
        await_orders(box, answer["leader"]["TIDELANE_NODE"])

        assert "/wake_up" not in box.log("giant")
        slow_card.change(0, mib=24576)
        until(lambda: stages(box) == ["running", "running"] and "/wake_up" in box.log("giant"))
