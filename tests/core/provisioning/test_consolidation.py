"""Jobs leave rented nodes at their checkpoints, when that pays."""

from functools import partial

import pytest

from harness import core
from harness.cloud import Cloud, pool
from harness.core import node, queue
from tidelane.model.data import CopiesObserved, CopyStage, CopyStatus
from tidelane.model.fleet import Offer

job = partial(core.job, checkpoints="s3://runs")
LAB = {"labels": {"site": "lab"}, "cache": "100TiB"}


def renting(*specs, price=5):
    cloud = Cloud()
    cloud.add(pool("west", price=price, labels={"site": "west"}, nodes="0..8"))
    cloud.submit(*specs)
    cloud.boot()
    return cloud


def save(cloud, *names, after="30m"):
    cloud.wait(after)
    for name in names:
        cloud.report(name, saved_ns=cloud.now)


def fetch_all(cloud):
    for copy in list(cloud.state.data.unsettled.values()):
        cloud.send(CopiesObserved(copy.node, (CopyStatus(copy.key, CopyStage.READY),)))


def test_a_gang_comes_home_at_its_next_checkpoint_and_its_nodes_go_back_at_once():
    cloud = renting(job("gang", gpus=8, nodes=2))
    save(cloud, "gang")
    cloud.wait("5m")
    cloud.send(node("a"), node("b"))
    cloud.wait("20m")
    assert not cloud.evicted

    save(cloud, "gang", after="5m")

    assert set(cloud.gpus("gang")) == {"a", "b"}
    assert [m.stage for m in cloud.machines()] == ["returning"] * 2


@pytest.mark.parametrize(
    "specs",
    [
        [queue("default", moves_per_hour=0), job("train", gpus=8)],
        [queue("default", guarantee=8), job("train", gpus=8, preemption="never")],
        [job("train", gpus=4), job("never-saves", gpus=4)],
        [core.job("train", gpus=8)],
    ],
    ids=[
        "its queue forbids it",
        "it may not be disturbed",
        "its node stays anyway",
        "its checkpoints are on that node",
    ],
)
def test_a_job_stays(specs):
    cloud = renting(*specs)
    cloud.wait("2h")
    cloud.send(node("own"))

    for _ in range(3):
        save(cloud, "train")

    assert not cloud.evicted


def test_small_jobs_gather_on_one_rented_node_and_then_rest():
    cloud = renting(*(job(name, gpus=4) for name in "abcd"))
    kept = {next(iter(cloud.gpus(name))): name for name in "abcd"}.values()
    for name in set("abcd") - set(kept):
        cloud.finish(name)

    for _ in range(6):
        save(cloud, *kept)

    assert len(cloud.evicted) == 1
    assert sorted(m.stage for m in cloud.machines()) == ["joined", "returning"]


@pytest.mark.parametrize(
    ("offer", "moves"),
    [
        (Offer("reserved", prepaid_left=1), True),
        (Offer("cheap", price=1), True),
        (Offer("near", price=4.9), False),
    ],
)
def test_a_long_job_gets_a_new_node_only_if_that_is_much_cheaper(offer, moves):
    cloud = renting(job("train", gpus=8))
    cloud.add(pool("east", price=9), offer)

    for _ in range(8):
        save(cloud, "train")
        cloud.boot()
        cloud.take_back()

    assert [m.pool for m in cloud.machines()] == ["east" if moves else "west"]
    assert len(cloud.evicted) == moves


def test_no_node_is_held_for_a_job_that_has_stopped_saving():
    cloud = renting(job("train", gpus=8))
    for _ in range(6):
        save(cloud, "train")
    cloud.add(pool("east", price=1))
    cloud.wait("10m")
    cloud.boot()
    assert len(cloud.machines("joined")) == 2

    cloud.wait("1h")

    assert [m.pool for m in cloud.machines("joined")] == ["west"]


def test_data_is_fetched_before_a_move_once_the_job_has_run_long_enough_to_pay_for_it():
    source = {"location": "s3://bucket/corpus", "site": "west", "price": 0.1}
    corpus = {"type": "dataset", "name": "corpus", "size": "1000GiB", "sources": [source]}
    cloud = Cloud()
    cloud.add(pool("west", price=5, labels={"site": "west"}))
    cloud.submit(corpus, job("train", gpus=8, data=["corpus"]))
    cloud.grant()
    cloud.send(node(cloud.machines()[0].id, cache="1TiB"))
    fetch_all(cloud)
    cloud.send(node("own", **LAB))

    for _ in range(4):  # The copy costs 100, and the node 40 an hour.
        save(cloud, "train")
    assert not cloud.state.data.on_node("own")
    for _ in range(2):
        save(cloud, "train")
    assert cloud.state.data.on_node("own")
    assert not cloud.evicted
    fetch_all(cloud)
    save(cloud, "train")

    assert list(cloud.gpus("train")) == ["own"]


def test_a_prepaid_node_is_filled_first_and_given_back_last():
    cloud = Cloud()
    cloud.add(pool("west", price=5), Offer("plain"), Offer("reserved", prepaid_left=1))
    cloud.submit(job("a", gpus=8), job("b", gpus=4))
    cloud.boot()
    [prepaid] = (m.id for m in cloud.machines() if m.prepaid)

    cloud.finish("a")
    cloud.wait("1h")
    cloud.run(job("c", gpus=4))
    assert list(cloud.gpus("c")) == [prepaid]
    cloud.finish("c")
    cloud.finish("b")
    cloud.wait("11m")

    assert [m.stage for m in cloud.machines()] == ["returning"] * 2
