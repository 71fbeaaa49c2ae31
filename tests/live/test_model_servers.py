"""vLLM and SGLang on a card that counts memory. The real vLLM is in the suite `stacks`."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from harness.cards import Cards
from harness.live import Live, is_gone, is_stopped, until

HARNESS = Path(__file__).parents[1] / "harness"
VLLM = [sys.executable, str(HARNESS / "vllm_double.py")]
SGLANG = [sys.executable, str(HARNESS / "sglang_double.py")]
SLEEPERS = {
    "vllm": [*VLLM, "--enable-sleep-mode"],
    "sglang": [*SGLANG, "--enable-memory-saver", "--enable-weights-cpu-backup"],
}
GIB = 1024
JAX = """
import os, time
from ledger import Context
context = Context()
fraction = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75))
context.allocate(int(context.total_mib * fraction))
print(os.getpid(), flush=True)
time.sleep(600)
"""


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("servers")) as live:
        live.cards = Cards(live.folder, {"mib": 80 * GIB})
        live.start("server", "server", "--port=0")
        live.start("gateway", "gateway", "--port=0", wait=False)
        live.start("a", "agent", "--name=a", env=live.cards.env)
        live.client.apply([{"type": "node", "name": "a", "memory": "20GiB"}])
        yield live


@pytest.fixture
def node(_cluster):
    """One 80GiB card, and 20GiB of host memory."""
    yield _cluster
    client = _cluster.client
    for workload in client.workloads():
        client.cancel(workload.id)
    until(lambda: not client.workloads())
    until(lambda: not client.nodes()[0].gpus[0].foreign_mib)


def ask(node, url):
    return json.loads(node.http(f"{url}/v1/models")[1])


def preallocating_job(node, gpu_memory):
    node.submit("train", [sys.executable, "-c", JAX], gpu_memory=gpu_memory)
    return int(until(lambda: node.log("train")))


def loading(node, name):
    return int(until(lambda: node.log(name).partition("loading ")[2]))


def history(node, name):
    return " / ".join(event.reason for event in node.client.describe(name).events)


@pytest.mark.parametrize(
    "run",
    [VLLM, f"cd / && {shlex.join(VLLM)}", SGLANG, [*SGLANG, "--mem-fraction-static=0.9"]],
    ids=["vllm-list", "vllm-shell", "sglang", "sglang-greedy"],
)
def test_a_server_fills_its_grant_and_no_more_so_that_a_job_fits_beside_it(node, run):
    url = node.serve("chat", run=run, gpu=1, gpu_memory="30GiB")
    job = preallocating_job(node, "48GiB")

    assert 21 * GIB < node.cards.held(0)[ask(node, url)["pid"]] <= 30 * GIB
    assert 46 * GIB < node.cards.held(0)[job] <= 48 * GIB


@pytest.mark.parametrize("run", [VLLM, SGLANG], ids=["vllm", "sglang"])
def test_a_server_that_starts_beside_a_job_gets_as_much(node, run):
    preallocating_job(node, "48GiB")

    url = node.serve("chat", run=run, gpu=1, gpu_memory="30GiB")

    assert 21 * GIB < node.cards.held(0)[ask(node, url)["pid"]] <= 30 * GIB


@pytest.mark.parametrize(("asked", "held_gib"), [(0.9, 29), (0.2, 16)])
def test_its_own_fraction_is_lowered_only_if_it_passes_the_grant(node, asked, held_gib):
    run = [*VLLM, f"--gpu-memory-utilization={asked}"]

    url = node.serve("chat", run=run, gpu=1, gpu_memory="30GiB", env={"VLLM_PLUGINS": "other"})

    assert node.cards.held(0)[ask(node, url)["pid"]] // GIB == held_gib
    said = until(lambda: "loading" in (log := node.log("chat")) and log)
    assert ("--gpu-memory-utilization is lowered from" in said) == (asked == 0.9)


def test_a_cache_size_beyond_the_grant_is_refused_by_name(node):
    run = [*VLLM, f"--kv-cache-memory-bytes={28 << 30}"]

    node.serve("chat", ready=0, run=run, gpu=1, gpu_memory="30GiB")

    reason = until(lambda: node.client.describe("chat").reason)
    assert "--kv-cache-memory-bytes asks for 28672MiB" in reason


def test_neighbours_hold_still_and_servers_take_turns_to_load(node, tmp_path):
    job = node.sleeper("train", gpu_memory="10GiB")
    (slow := tmp_path / "slow").touch()
    shares = {"run": VLLM, "gpu": 0.5, "gpu_memory": "30GiB", "ready": 0}

    node.serve("first", env={"LOADING": str(slow)}, **shares)
    first = loading(node, "first")
    node.serve("second", **shares)
    until(lambda: [f for f in node.home.glob("**/plugin/report") if f.read_text()][1:])

    assert is_stopped(job)
    assert list(node.cards.held(0)) == [first]
    slow.unlink()
    second = loading(node, "second")
    until(lambda: node.client.describe("second").ready and not is_stopped(job))
    assert node.cards.held(0)[first] == node.cards.held(0)[second]


@pytest.mark.parametrize("server", SLEEPERS)
def test_a_sleeper_needs_host_memory_only_for_its_weights(node, server):
    url = node.serve("chat", run=SLEEPERS[server], gpu=1, offload=server)
    pid = ask(node, url)["pid"]
    awake_mib = node.cards.held(0)[pid]

    node.serve("urgent", gpu=1, priority=9)
    assert node.cards.held(0)[pid] < 2 * GIB
    node.client.cancel("urgent")

    answer = ask(node, url)
    assert (answer["pid"], len(answer["calls"])) == (pid, 2)
    assert node.cards.held(0)[pid] == awake_mib > 20 * GIB


def test_a_replica_whose_weights_do_not_fit_in_host_memory_says_so(node):
    fields = {"replicas": "0..1", "idle_timeout": "1s", "env": {"WEIGHTS_MIB": str(30 * GIB)}}
    ask(node, node.serve("chat", ready=0, run=SLEEPERS["vllm"], gpu=1, offload="vllm", **fields))

    until(lambda: "could not sleep" in history(node, "chat"))

    assert "it needs 30GiB of host memory, and a has 20GiB free" in history(node, "chat")


@pytest.mark.parametrize(
    ("server", "run", "flag"),
    [
        ("vllm", VLLM, "--enable-sleep-mode"),
        ("sglang", [*SGLANG, "--enable-memory-saver"], "--enable-weights-cpu-backup"),
    ],
)
def test_a_missing_flag_is_named_before_the_weights_are_loaded(node, tmp_path, server, run, flag):
    (slow := tmp_path / "slow").touch()
    node.serve("chat", ready=0, run=run, gpu=1, offload=server, env={"LOADING": str(slow)})

    reason = until(lambda: node.client.describe("chat").reason)
    assert reason == f"replica 0 cannot sleep: it needs {flag} on its command line"

    pid = loading(node, "chat")
    slow.unlink()
    until(lambda: node.client.describe("chat").ready)
    node.serve("urgent", gpu=1, priority=9)
    assert is_gone(pid)


def test_without_the_plugin_a_missing_flag_is_named_once_it_is_ready(node):
    run = ["env", f"PYTHONPATH={node.cards.env['PYTHONPATH']}", *VLLM]

    node.serve("chat", run=run, gpu=1, offload="vllm")

    assert "it needs --enable-sleep-mode" in node.client.describe("chat").reason


def test_a_server_that_escapes_its_limit_is_stopped_when_a_job_needs_the_room(node):
    run = ["env", f"PYTHONPATH={node.cards.env['PYTHONPATH']}", *VLLM]
    pid = ask(node, node.serve("chat", run=run, gpu=1, gpu_memory="30GiB"))["pid"]

    preallocating_job(node, "48GiB")

    assert is_gone(pid)
    until(lambda: "which it shares, and was granted 30GiB" in history(node, "chat"))


def test_callers_cannot_reach_sglangs_own_routes(node):
    url = node.serve("chat", run=SLEEPERS["sglang"], gpu=1, offload="sglang")
    paths = ["release_memory_occupation", "update_weights_from_disk", "server_info"]

    assert {node.http(f"{url}/{path}", b"{}")[0] for path in paths} == {404}
    assert node.http(f"{url}/generate", b"{}")[0] == 200
