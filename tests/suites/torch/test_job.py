import json
import sysconfig
import time
import venv

import pytest
import torch

from harness.live import until
from harness.trainer import Run, digest


def undisturbed(steps):
    run = Run()
    while run.steps < steps:
        run.step()
    return run.digest()


def test_100_pauses_and_10_offloads_change_no_bit_of_a_script_without_tidelane(gym, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    url = gym.serve(gpu=2, gpu_memory="20GiB", selector={"node": "a"})
    gym.train(
        python=[str(tmp_path / "bare/bin/python")],
        env={"PYTHONPATH": sysconfig.get_path("purelib")},
        gpu_memory="50GiB",
    )
    [(pid, package)] = gym.said(r"process (\d+) of 1 with (.*)")
    assert "/control/lib/" in package

    seen = []
    for _ in range(10):
        for _ in range(10):
            seen += json.loads(gym.http(f"{url}/?look={pid}")[1])["states"]
            time.sleep(0.03)
        gym.push_aside(gpu_memory="50GiB")
        assert gym.client.describe("train").state == "offloaded"
        gym.let_back()

    # On a crowded machine a process may not get the turn that it needs to stop.
    assert seen.count("T") >= 90, seen
    [(disturbed, _)] = gym.finish()
    assert disturbed == undisturbed(int(gym.logged(r"step (\d+)")[-1]))
    assert gym.events().count("offloaded") == 10
    assert gym.client.describe("train").restarts == 0


def test_an_offloaded_job_outlives_its_agent_and_saves_without_its_gpu(gym):
    gym.train("--saves=when-asked", offload="none")
    gym.push_aside()
    parked_at = gym.steps()

    gym.kill("a")
    gym.start("a")
    time.sleep(0.5)
    assert (gym.client.describe("train").state, gym.steps()) == ("offloaded", parked_at)
    gym.let_back()
    gym.steps_on()
    [node] = [node for node in gym.client.nodes() if node.name == "a"]
    assert node.memory_booked_mib > 0  # Its buffers, which it keeps.
    gym.push_aside()
    parked_at = gym.steps()
    gym.client.cancel("train")

    gym.reaches("train", "cancelled")
    steps, weights = torch.load(gym.workdir / "saved-0.pt")
    assert (steps, digest(weights)) == (parked_at[0], undisturbed(steps))


def test_a_scripts_own_sigterm_handler_finds_its_tensors_whole_while_offloaded(gym):
    gym.train("--saves=on-sigterm")
    gym.push_aside()

    gym.client.cancel("train")

    gym.reaches("train", "cancelled")
    steps, weights = torch.load(gym.workdir / "saved-0.pt")
    assert digest(weights) == undisturbed(steps)


@pytest.mark.parametrize("known_before", [True, False])
def test_a_job_with_cuda_graphs_is_evicted_with_a_reason_and_saves_first(gym, known_before):
    def go_on_once_ordered():
        if not known_before:
            until(lambda: gym.stages() == ["offloading"])
            hold.unlink()

    hold = gym.workdir / "hold"
    if known_before:
        (gym.workdir / "capture").touch()
    gym.train("--saves=when-asked")
    if not known_before:
        hold.touch()  # At its next boundary it might find the graphs by itself.
        (gym.workdir / "capture").touch()
        until(lambda: gym.said("captured"))

    gym.push_aside(meanwhile=go_on_once_ordered)

    [eviction] = [e for e in gym.client.describe("train").events if e.event == "evicted"]
    assert ("CUDA graphs" in eviction.reason) != known_before
    gym.logged("will be evicted, not offloaded: it has captured CUDA graphs")
    assert (gym.workdir / "saved-0.pt").exists()


def test_with_vmm_a_job_with_cuda_graphs_offloads_and_says_that_it_only_rehearses(gym):
    (gym.workdir / "capture").touch()
    gym.train(offload="vmm")

    gym.push_aside()
    assert gym.client.describe("train").state == "offloaded"
    gym.let_back()

    [(disturbed, undisturbed)] = gym.finish()
    assert disturbed == undisturbed
    gym.logged("vmm is rehearsed without torch_memory_saver")
