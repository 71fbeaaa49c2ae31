from msgspec.structs import replace

from harness.cloud import Cloud, pool
from harness.core import job, node
from tidelane.model.data import CopiesObserved, CopyStage, CopyStatus
from tidelane.model.reports import Contact


def rented_for_a_job(cache="1TiB", **dataset):
    cloud = Cloud()
    cloud.add(pool("burst", idle_timeout="10m", labels={"site": "east"}))
    cloud.submit(
        {"type": "dataset", "name": "c4", "size": "100G", "sources": "s3://corpus"} | dataset
    )
    cloud.submit(job("train", 8, data="c4"))
    cloud.grant()
    for m in cloud.machines("starting"):
        cloud.send(replace(node(m.id, cache=cache), pool=m.pool, contact=Contact(m.id)))
    return cloud


def answer(cloud, stage):
    for c in list(cloud.state.data.copies.values()):
        cloud.send(CopiesObserved(c.node, (CopyStatus(c.key, stage, c.attempt),)))


def test_a_node_that_fetches_is_kept_and_no_second_one_is_rented():
    cloud = rented_for_a_job()
    cloud.wait("1h")
    assert [machine.stage for machine in cloud.machines()] == ["joined"]
    assert "is being fetched" in cloud.reason("train")
    answer(cloud, CopyStage.READY)
    assert cloud.running == {"train"}


def test_nothing_is_rented_where_the_data_may_not_go():
    assert not rented_for_a_job(sites="lab").machines()


def test_a_node_that_cannot_fetch_goes_back_and_is_not_replaced():
    cloud = rented_for_a_job()
    for _ in range(30):
        answer(cloud, CopyStage.FAILED)
        cloud.wait("1m")
        cloud.take_back()
    assert not cloud.machines()
    assert "c4 cannot be fetched" in cloud.reason("train")


def test_a_pool_whose_caches_are_too_small_does_not_keep_growing():
    cloud = rented_for_a_job(cache="10GiB")
    cloud.wait("11m")
    cloud.take_back()
    cloud.wait("1m")
    assert not cloud.machines()
