import pytest

from harness.cloud import Cloud, pool
from harness.core import job, node, service
from tidelane.model.errors import Refused
from tidelane.model.events import SetAdmissionHolds
from tidelane.model.fleet import Offer, PoolFailed, Requested
from tidelane.model.records import AdmissionHold
from tidelane.model.units import HOUR


def test_an_unschedulable_job_gets_a_node_which_goes_back_when_idle():
    cloud = Cloud()
    cloud.add(pool("burst", idle_timeout="10m"))

    cloud.submit(job("train", gpus=8))
    cloud.boot()
    assert cloud.running == {"train"}

    cloud.finish("train")
    cloud.wait("9m")
    assert [m.stage for m in cloud.machines()] == ["joined"]
    cloud.wait("2m")
    cloud.take_back()
    assert not cloud.machines()
    assert not cloud.state.nodes


def test_nodes_on_their_way_count_as_supply():
    cloud = Cloud(node("own", gpus=8))
    cloud.add(pool("burst"))

    cloud.submit(*(job(f"j{n}", gpus=4) for n in range(5)))
    cloud.grant()
    cloud.wait("3m")

    assert len(cloud.machines()) == 2


def test_a_gang_is_asked_for_in_one_request_or_not_at_all():
    cloud = Cloud()
    cloud.add(pool("batch", "slurm", nodes="0..4"), Offer("pilot", together=True))

    cloud.submit(job("huge", gpus=8, nodes=5))
    assert not cloud.machines()
    cloud.cancel("huge")
    cloud.submit(job("gang", gpus=8, nodes=3))

    assert [m.rank for m in cloud.machines()] == [0, 1, 2]
    assert len({m.request for m in cloud.machines()}) == 1


def test_a_job_larger_than_any_node_or_pool_is_refused_at_once():
    """Case 8."""
    cloud = Cloud(node("own", gpus=4))
    cloud.add(pool("burst", gpu="H100:8"))

    with pytest.raises(Refused, match=r"no node has 9 GPUs \(the most is 8\)"):
        cloud.submit(job("nine", gpus=9))
    assert not cloud.machines()


def test_a_job_waits_while_a_pool_cannot_say_what_it_has():
    cloud = Cloud(node("own", gpus=4))
    cloud.submit(pool("burst", gpu=None))

    cloud.submit(job("nine", gpus=9))

    assert cloud.state_of("nine") == "pending"


def test_offline_work_takes_the_cheapest_pool_and_online_work_the_quickest():
    cloud = Cloud()
    cloud.add(pool("cheap", price=1, lead_time="10m"))
    cloud.add(pool("quick", price=5, lead_time="1m"))

    cloud.submit(job("train", gpus=8))
    cloud.boot()
    cloud.submit(service("chat", gpus=8, replicas=2))

    assert [m.pool for m in cloud.machines("joined")] == ["cheap"]
    assert "quick" in {m.pool for m in cloud.machines("requested")}


def test_a_selector_keeps_work_from_renting_elsewhere():
    cloud = Cloud()
    cloud.add(pool("us", price=1, labels={"site": "us"}))
    cloud.add(pool("eu", price=9, labels={"site": "eu"}))

    cloud.submit(job("private", selector={"site": "eu"}))
    cloud.boot()

    assert [m.pool for m in cloud.machines()] == ["eu"]
    assert cloud.running == {"private"}


def test_a_job_waits_for_gpus_that_are_free_sooner_than_a_rented_node():
    cloud = Cloud(node("own"))
    cloud.add(pool("burst", price=5, lead_time="5m"))
    cloud.run(job("short", gpus=8, max_duration="3m"))

    cloud.submit(job("next", gpus=8))

    assert not cloud.machines()


def test_offline_work_rents_only_when_its_patience_ends():
    cloud = Cloud()
    cloud.add(pool("burst", price=5, patience="1h"))

    cloud.submit(job("train"))
    cloud.wait("59m")
    assert not cloud.machines()
    cloud.wait("2m")
    assert len(cloud.machines()) == 1


def test_an_embargo_on_renting_leaves_free_pools_open():
    cloud = Cloud()
    cloud.add(pool("burst", price=5))
    cloud.send(
        SetAdmissionHolds((AdmissionHold("b", "the budget is spent", "renting", owner="ada"),))
    )

    cloud.submit(job("train"))
    assert not cloud.machines()
    cloud.add(pool("batch", "slurm"))
    assert [m.pool for m in cloud.machines()] == ["batch"]


def test_a_shortage_falls_to_the_next_offer_and_a_broken_pool_to_the_next_pool():
    cloud = Cloud()
    cloud.add(pool("a", price=1), Offer("first"), Offer("second"))
    cloud.add(pool("b", price=2))
    cloud.submit(job("train"))

    cloud.send(Requested("a", (cloud.machines()[0].id,), 0, "no capacity", declined=True))
    assert [m.offer for m in cloud.machines()] == ["second"]
    assert cloud.view("a").reason.startswith("no capacity")

    declined = Requested("a", (cloud.machines()[0].id,), 0, "no keys", declined=True)
    cloud.send(PoolFailed("a", "no keys"), declined)
    assert [m.pool for m in cloud.machines()] == ["b"]


def slurm_with_switches():
    cloud, terms = Cloud(), {"together": True, "queues": True}
    offers = Offer("anywhere", **terms), Offer("one leaf", alike=("switch",), **terms)
    cloud.add(pool("batch", "slurm"), *offers)
    return cloud


def refuse(cloud):
    ids = tuple(machine.id for machine in cloud.machines())
    cloud.send(Requested("batch", ids, 0, "sbatch: invalid account", declined=True))


def test_a_refused_request_is_not_made_again_at_once_on_stricter_terms():
    cloud = slurm_with_switches()
    cloud.submit(job("train"))

    refuse(cloud)

    assert cloud.view("batch").reason.endswith("tried again in 30s")
    cloud.wait("29s")
    assert not cloud.machines()
    cloud.wait("2s")
    assert [m.offer for m in cloud.machines()] == ["anywhere"]


def test_a_refusal_of_strict_terms_does_not_hold_up_work_that_needs_none():
    cloud = slurm_with_switches()
    cloud.submit(job("gang", gpus=8, nodes=2, within="switch"))
    assert {m.offer for m in cloud.machines()} == {"one leaf"}

    refuse(cloud)
    cloud.submit(job("small"))

    assert [m.offer for m in cloud.machines()] == ["anywhere"]


def test_a_job_says_that_it_waits_for_a_node_for_as_long_as_that_boots():
    cloud = Cloud()
    cloud.add(pool("burst"))
    cloud.submit(job("train"))

    cloud.grant()
    cloud.wait("1m")

    assert cloud.reason("train") == "waits for a node that is on its way from the pool burst"
    assert cloud.why("train").remedies == []


def test_a_replica_is_replaced_before_its_node_expires():
    cloud = Cloud()
    cloud.add(pool("batch", "slurm", max_duration="1h"))
    cloud.submit(service("chat", gpus=8, replicas=1))
    cloud.boot(duration_ns=HOUR)
    (old,) = cloud.machines()

    cloud.wait("57m")
    assert list(cloud.gpus("chat")) == [old.id]
    cloud.boot(duration_ns=HOUR)
    cloud.wait("1s")

    assert [m.id for m in cloud.machines("returning")] == [old.id]
    assert cloud.running == {"chat"}
