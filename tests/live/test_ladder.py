"""The rungs that need no PyTorch. The others are in the suite `torch`."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.cards import Cards
from harness.live import Live, is_gone, until

HARNESS = Path(__file__).parents[1] / "harness"
VLLM = [sys.executable, str(HARNESS / "vllm_double.py"), "--enable-sleep-mode"]


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("measured")) as live:
        live.cards = Cards(live.folder, {"mib": 24576}, {"mib": 24576})
        live.start("server", "server", "--port=0")
        live.start("gateway", "gateway", "--port=0", wait=False)
        live.start("a", "agent", "--name=a", env=live.cards.env)
        live.client.apply([{"type": "node", "name": "a", "memory": "1TiB"}])
        yield live


@pytest.fixture
def box(_cluster):
    """A node with two 24GiB cards, as the double for NVML shows them."""
    yield _cluster
    client = _cluster.client
    for workload in client.workloads():
        client.cancel(workload.id)
    _cluster.cards.change(0, processes={}, rows=[0, 0, 0, 0])
    until(lambda: not client.workloads())
    until(lambda: not any(gpu.foreign_mib or gpu.fault for gpu in client.nodes()[0].gpus))


def stage(box, name):
    return [allocation.stage for allocation in box.client.describe(name).allocations]


def reasons(box, name):
    return " / ".join(event.reason for event in box.client.describe(name).events)


def test_a_vllm_replica_finishes_its_requests_sleeps_and_wakes(box):
    url = box.serve("chat", run=VLLM, gpu=2, offload="vllm")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(box.http, f"{url}/v1/slow")
        until(lambda: "working" in box.log("chat"))

        box.serve("urgent", gpu=2, priority=9)

        assert stage(box, "chat") == ["offloaded"]
        first = json.loads(slow.result()[1])
    box.client.cancel("urgent")

    answer = json.loads(box.http(f"{url}/v1/models")[1])
    assert answer == {"pid": first["pid"], "calls": ["/sleep?level=1", "/wake_up"]}


def test_callers_cannot_reach_vllms_own_routes(box):
    url = box.serve("chat", run=VLLM, gpu=1, offload="vllm")
    paths = ["sleep?level=1", "wake_up", "/sleep/", "%73leep", "v1/%2e%2e/sleep", "collective_rpc"]
    paths += ["v1/load_lora_adapter", "v1//fault_tolerance/apply", "inference/v1/abort_requests"]

    assert {box.http(f"{url}/{path}", b"{}")[0] for path in paths} == {404}
    assert json.loads(box.http(f"{url}/v1/models")[1])["calls"] == []


def test_a_replica_that_fails_to_sleep_is_stopped_with_the_reason(box):
    box.serve("chat", run=VLLM, gpu=2, offload="vllm", env={"SLEEP_STATUS": "500"})

    box.serve("urgent", gpu=2, priority=9)

    assert "vLLM answered /sleep?level=1 with 500" in reasons(box, "chat")


def test_of_two_equal_jobs_the_one_that_reported_a_checkpoint_is_evicted(box):
    box.sleeper("careless", gpu=1)
    saving = 'echo $$; while :; do touch "$TIDELANE_SAVED"; sleep 0.1; done'
    box.submit("careful", saving, gpu=1)
    until(lambda: box.log("careful"))
    time.sleep(2)  # A node looks once a second.

    box.sleeper("urgent", gpu=1, priority=9)

    assert box.client.describe("careful").state == "pending"


def test_a_job_that_passes_its_share_beside_a_replica_is_stopped(box):
    url = box.serve(gpu=2, gpu_memory="20GiB")
    replica, job = json.loads(box.http(url)[1])["pid"], box.sleeper("greedy", gpu_memory="2000MiB")
    [index] = box.client.describe("greedy").gpus["a"]

    box.cards.change(index, processes={replica: 16_000, job: 6000})

    assert "was granted 2000MiB" in box.reaches("greedy", "failed").reason
    assert is_gone(job)
    assert json.loads(box.http(url)[1])["pid"] == replica


def test_foreign_use_and_faults_reach_the_scheduler(box):
    box.cards.change(0, processes={box.processes["server"].pid: 20 * 1024})
    until(lambda: box.client.nodes()[0].gpus[0].foreign_mib == 20 * 1024)
    box.sleeper("train", gpu_memory="10GiB")
    box.cards.change(0, rows=[0, 1, 1, 0])

    assert box.client.describe("train").gpus == {"a": [1]}
    assert "needs a reset" in until(lambda: box.client.nodes()[0].gpus[0].fault)


def test_a_gpu_is_handed_on_only_when_its_memory_shows_free(box):
    url = box.serve("chat", run=VLLM, gpu=2, offload="vllm")
    sleeper = json.loads(box.http(url)[1])["pid"]
    box.cards.change(0, processes={sleeper: 12 * 1024})

    box.serve("urgent", gpu=2, priority=9)

    assert is_gone(sleeper)
    assert "it left 12GiB on GPU 0" in reasons(box, "chat")
