"""A slice of the simulated fault campaign. `python -m benchmarks.campaign` runs 10,000 seeds."""

import pytest

from harness.campaign.run import play
from harness.campaign.server import Server
from tidelane.model.events import NodeGone
from tidelane.model.states import RESIDENT, STAGE_RESOURCES, Stage


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_the_rules_hold_through_faults_and_all_work_ends_after_them(first):
    for seed in range(first, first + 20):
        print(f"To replay: python -m benchmarks.campaign --replay {seed}")
        assert play(seed)


@pytest.mark.parametrize("seed", [240, 382, 813, 6140, 8190, 8860])
def test_the_rules_hold_where_two_claims_meet_in_one_step(seed):
    assert play(seed)


def test_a_seed_replays():
    assert play(7) == play(7) != play(8)


def campaign():
    for seed in range(200):
        play(seed)


def test_it_catches_a_server_that_takes_silence_for_death(monkeypatch):
    def give_up(server, node, link):
        if not node.linked:
            server.post(NodeGone(node.name, "it is silent"))

    monkeypatch.setattr(Server, "notice_silence", give_up)

    with pytest.raises(AssertionError, match=r"rule [27]"):
        campaign()


def test_it_catches_a_core_that_frees_a_gpu_when_it_orders_the_pause(monkeypatch):
    monkeypatch.setitem(
        STAGE_RESOURCES, Stage.PAUSING, STAGE_RESOURCES[Stage.PAUSING]._replace(now=RESIDENT)
    )
    monkeypatch.setitem(
        STAGE_RESOURCES, Stage.STOPPING, STAGE_RESOURCES[Stage.STOPPING]._replace(now=RESIDENT)
    )

    # With this fault nobody waits for room, which the check of rule 4 would notice first.
    monkeypatch.setattr("harness.campaign.server._preempted", lambda _: False)

    with pytest.raises(AssertionError, match="rules 1 and 2"):
        campaign()
