import re
import time

from harness.live import until

COLLECTIVE_S = 5


def test_a_ddp_gang_on_two_agents_gives_way_at_one_step_and_outwaits_its_collectives(gym):
    gym.train("--wrap=ddp", f"--collective-seconds={COLLECTIVE_S}", nodes=2)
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
    until(lambda: (before := gym.steps(), time.sleep(0.5)) and gym.steps() == before)
    assert len(set(gym.steps().values())) == 1
    gym.client.resume("train")
    gym.steps_on()

    digests = gym.finish()
    assert len(digests) == 4
    assert all(disturbed == undisturbed for disturbed, undisturbed in digests)
    assert gym.client.describe("train").restarts == 0


def test_an_fsdp_gang_offloads_and_its_ranks_save_at_one_step_when_stopped(gym):
    gym.train("--wrap=fsdp", "--saves=when-asked", nodes=2, gpu=1)
    gym.push_aside("b")
    gym.reaches("train", "offloaded")
    gym.let_back()
    gym.steps_on()
    gym.push_aside("a")
    gym.reaches("train", "offloaded")
    parked_at = gym.steps()

    gym.client.cancel("train")

    gym.reaches("train", "cancelled")
    assert gym.said(r"^0: saved (\d+)") == [str(parked_at[0])]
    assert {path.name for path in gym.workdir.glob("*.pt")} == {"saved-0.pt", "saved-1.pt"}


def test_an_elastic_gang_shrinks_for_urgent_work_and_grows_back(gym):
    def worlds():
        log = b"".join(gym.client.logs("train", rank=0)).decode()
        return re.findall(r"process \d+ of (\d)", log) or [""]

    gym.train("--wrap=ddp", nodes="1..2", gpu=1, preemption="evict")
    until(lambda: worlds()[-1] == "2", within=150)
    second = next(a.node for a in gym.client.describe("train").allocations if a.rank == 1)

    gym.push_aside(second)
    until(lambda: worlds()[-1] == "1", within=150)
    gym.client.cancel("urgent")
    until(lambda: worlds()[-1] == "2", within=150)

    assert gym.finish()
    assert gym.client.describe("train").restarts == 0
