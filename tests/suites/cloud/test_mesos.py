"""A real server against the double of Mesos's master, which really runs the tasks."""

import sys

import pytest

from harness.live import until
from harness.mesos_double import Mesos
from tidelane.client.transport import Transport
from tidelane.host.home import Access
from tidelane.model.fleet_views import PoolView


@pytest.fixture
def mesos(tmp_path):
    with Mesos(tmp_path, masters=2) as mesos:
        yield mesos


def pool(mesos, name="borrowed", **fields):
    return {
        "type": "pool",
        "name": name,
        "provider": "mesos",
        "masters": mesos.urls,
        "user": "tidelane",
        "gpu": "H100:2",
        "cpu": 2,
        "memory": "4GiB",
        "python": sys.executable,
        "idle_timeout": "1s",
        "emulate_gpus": True,
    } | fields


def pools(live):
    server = Transport(Access(**live.access), 30)
    return {view.name: view for view in server.call("GET", "/pools", list[PoolView])}


def test_a_job_runs_on_a_borrowed_agent_over_a_restart_and_a_kill_and_the_agent_goes_back(
    mesos, live
):
    mesos.add_agent(gpus=2, rack="r1")
    live.start("server", "server", "--port=0")
    port = live.access["url"].rpartition(":")[2]
    live.client.apply(
        [
            pool(mesos, setup="export FROM_SETUP=yes", nodes="0..2"),
            pool(mesos, "huge", gpu="H100:16"),
            pool(mesos, "locked", principal="p", secret_file=str(live.folder / "none")),
        ]
    )
    script = """
        echo "run $TIDELANE_RESTART_COUNT on $CUDA_VISIBLE_DEVICES $FROM_SETUP$TIDELANE_PILOT."
        [ -e saved ] && exit
        trap 'touch saved; exit 143' TERM; echo ready; sleep 600 & wait
    """

    live.submit("train", script, gpu=2)
    until(lambda: "ready" in live.log("train"), 90)

    [node] = live.client.nodes()
    assert node.labels.items() >= {"rack": "r1", "mesos-agent": "host-S0"}.items()
    assert "has 16 GPUs (the most is 2)" in pools(live)["huge"].reason
    assert "secret_file, on the server" in pools(live)["locked"].reason

    live.kill("server")
    live.start("server", "server", f"--port={port}")
    live.reaches("train", "running", 60)
    assert list(mesos.live_tasks()) == [node.name]

    mesos.kill(node.name)
    live.reaches("train", "succeeded", 120)
    assert live.log("train").count("on 0,1 yes.") == 2
    until(lambda: not mesos.tasks and not pools(live)["borrowed"].machines, 60)
    assert len(mesos.frameworks) == 2
    assert not mesos.offers
