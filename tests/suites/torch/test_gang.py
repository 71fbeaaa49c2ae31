import re
import sys
import time
from pathlib import Path

from harness.live import is_stopped, until

COLLECTIVE_S = 5
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
BRISK_TORCHRUN = (sys.executable, str(Path(__file__).with_name("brisk_torchrun.py")))


def test_a_ddp_gang_on_two_agents_gives_way_at_one_step_and_outwaits_its_collectives(gym):
    def stand_at_one_step():
        before = gym.steps()
        time.sleep(0.5)
        return gym.steps() == before and len(set(before.values())) == 1

    gym.train("--wrap=ddp", f"--collective-seconds={COLLECTIVE_S}", python=BRISK_TORCHRUN, nodes=2)
    gym.steps_on()

    gym.push_aside("b")
    gym.reaches("train", "offloaded")
    parked_at = gym.steps()
    assert sorted(parked_at) == [0, 1, 2, 3]
    assert len(set(parked_at.values())) == 1

    timed_out_at = time.monotonic() + COLLECTIVE_S
    gym.kill("b")
    gym.start("b")
    time.sleep(max(timed_out_at - time.monotonic(), 1))
    assert gym.steps() == parked_at
    gym.let_back()
    gym.steps_on()

    gym.client.pause("train")
    until(stand_at_one_step)
    assert not any(is_stopped(int(pid)) for pid in gym.said(r"process (\d+) of 4"))
    gym.client.resume("train")
    gym.steps_on()

    digests = gym.finish(ranks=4)
    assert len(digests) == 4
    assert all(disturbed == undisturbed for disturbed, undisturbed in digests)
    assert gym.client.describe("train").restarts == 0


def test_an_fsdp_gang_offloads_and_its_ranks_save_at_one_step_when_stopped(gym):
    gym.train("--wrap=fsdp", "--saves=when-asked", python=TORCHRUN, nodes=2, gpu=1)
    gym.push_aside("b")
    gym.reaches("train", "offloaded")
    gym.let_back()
    gym.steps_on()
    gym.push_aside("a")
    gym.reaches("train", "offloaded")
    parked_at = gym.steps()

    gym.client.cancel("train")

    gym.reaches("train", "cancelled")
    assert gym.logged(r"^\d: saved (\d+)", 2) == [str(parked_at[0])] * 2
    assert {path.name for path in gym.workdir.glob("*.pt")} == {"saved-0.pt", "saved-1.pt"}


def test_an_elastic_gang_shrinks_for_urgent_work_and_grows_back(gym):
    def worlds():
        [log] = gym.home.glob(f"agents/*/tasks/{gym.job}-0-0-0/log")
        return re.findall(r"process \d+ of (\d)", log.read_text()) or [""]

    gym.train("--wrap=ddp", python=BRISK_TORCHRUN, nodes="1..2", gpu=1, preemption="evict")
    until(lambda: worlds()[-1] == "2", within=150)
    second = next(a.node for a in gym.client.describe("train").allocations if a.rank == 1)

    gym.push_aside(second)
    until(lambda: worlds()[-1] == "1", within=150)
    gym.client.cancel("urgent")
    until(lambda: worlds()[-1] == "2", within=150)

    assert all(disturbed == undisturbed for disturbed, undisturbed in gym.finish(ranks=2))
    assert gym.client.describe("train").restarts == 0
