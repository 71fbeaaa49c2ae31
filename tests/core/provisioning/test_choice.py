"""One decision across clouds: what is prepaid, price, wait, shortages and data."""

import pytest
from msgspec.structs import replace

from harness.cloud import Cloud, pool
from harness.core import job, node, service
from tidelane.model.events import SetAdmissionHolds
from tidelane.model.fleet import Offer, Requested
from tidelane.model.records import AdmissionHold
from tidelane.model.units import HOUR

PLAIN = Offer("plain")
HOLD = AdmissionHold("b", "the budget is spent", "renting", owner="ada")


def reserved(left, **fields):
    return Offer("reserved", prepaid_left=left, **fields)


def bucket(name, size, site, price=0.09, speed="500MiB", **fields):
    source = {"location": f"s3://bucket/{name}", "site": site, "price": price, "speed": speed}
    return {"type": "dataset", "name": name, "size": size, "sources": [source]} | fields


def two_clouds(*nodes, east=(), west=(), dear=5):
    cloud = Cloud(*nodes)
    cloud.add(pool("east", price=4, labels={"site": "east"}), *east)
    cloud.add(pool("west", price=dear, labels={"site": "west"}), *west)
    return cloud


def asked(cloud, *stages):
    return sorted((m.pool, m.offer) for m in cloud.machines(*stages))


def decline(cloud):
    for machine in cloud.machines("requested"):
        cloud.send(Requested(machine.pool, (machine.id,), 0, "no capacity", declined=True))


@pytest.mark.parametrize("work", [job("train", gpus=8), service("chat", gpus=8, replicas=1)])
def test_what_is_prepaid_is_used_before_a_cheaper_and_quicker_cloud(work):
    cloud = Cloud()
    cloud.add(pool("east", price=1, lead_time="1m"))
    cloud.add(pool("west", price=9, lead_time="9m"), PLAIN, reserved(1))

    cloud.submit(work)

    assert asked(cloud) == [("west", "reserved")]


def test_no_more_is_asked_of_a_reservation_than_is_left_even_before_the_cloud_counts_it():
    cloud = two_clouds(west=(PLAIN, reserved(2)))

    for n in range(3):
        cloud.submit(job(f"j{n}", gpus=8))

    assert asked(cloud) == [("east", "plain"), ("west", "reserved"), ("west", "reserved")]
    [view] = cloud.view("west").prepaid
    assert (view.kind, view.held, view.left) == ("reserved", 2, 0)


def test_a_gang_larger_than_the_reservation_rents_only_the_rest():
    cloud = Cloud()
    cloud.add(pool("west", price=5), PLAIN, reserved(2))

    cloud.submit(job("gang", gpus=8, nodes=3))

    assert sorted((m.offer, m.rank) for m in cloud.machines()) == [
        ("plain", 0),
        ("reserved", 0),
        ("reserved", 1),
    ]
    assert len({m.request for m in cloud.machines()}) == 2


@pytest.mark.parametrize(
    ("dear", "expected"),
    [
        (5, [("west", "plain"), ("west", "reserved")]),
        (9, [("east", "plain"), ("east", "plain")]),
    ],
)
def test_a_gang_weighs_a_reservation_and_the_rent_of_the_rest_against_another_cloud(dear, expected):
    cloud = two_clouds(west=(PLAIN, reserved(1)), dear=dear)

    cloud.submit(job("gang", gpus=8, nodes=2, within="pool"))

    assert asked(cloud) == expected


def test_a_gang_that_cannot_use_a_reservation_does_not_rent_beside_it_for_more():
    cloud = two_clouds(west=(PLAIN, reserved(1, ends_ns=Cloud().now + HOUR)))

    cloud.submit(job("gang", gpus=8, nodes=2, within="pool", max_duration="2h"))

    assert asked(cloud) == [("east", "plain"), ("east", "plain")]


def test_neither_patience_nor_a_spent_budget_keeps_work_from_what_is_prepaid():
    cloud = Cloud()
    cloud.add(pool("west", price=5, patience="1h"), PLAIN, reserved(1))
    cloud.send(SetAdmissionHolds((HOLD,)))

    cloud.submit(job("a", gpus=8), job("b", gpus=8))

    assert asked(cloud) == [("west", "reserved")]


def test_a_block_is_used_from_its_start_and_emptied_before_its_end():
    cloud = Cloud()
    block = reserved(1, starts_ns=cloud.now + HOUR, ends_ns=cloud.now + 3 * HOUR)
    cloud.add(pool("west", price=5), block)
    cloud.submit(job("train", gpus=8, grace="2m"))

    cloud.wait("59m")
    assert not cloud.machines()
    cloud.wait("1m")
    cloud.boot()
    cloud.wait("1h57m")
    assert cloud.running == {"train"}
    cloud.wait("1m")
    assert not cloud.running
    cloud.take_back()
    assert not cloud.machines()


def test_a_block_that_is_extended_keeps_its_work():
    cloud = Cloud()
    block = reserved(1, ends_ns=cloud.now + HOUR)
    cloud.add(pool("west", price=5), block)
    cloud.submit(job("train", gpus=8))
    cloud.boot()

    cloud.offers["west"] = (replace(block, prepaid_left=0, ends_ns=block.ends_ns + HOUR),)
    cloud.list_instances()
    cloud.wait("90m")

    assert cloud.running == {"train"}


def test_a_job_that_would_outlast_a_block_rents():
    cloud = two_clouds(west=(reserved(1, ends_ns=Cloud().now + HOUR),))

    cloud.submit(job("long", gpus=8, max_duration="2h"))

    assert asked(cloud) == [("east", "plain")]


def test_a_cloud_that_was_short_lately_loses_a_close_call_until_that_is_forgotten():
    cloud = two_clouds(dear=4.04)
    cloud.submit(job("first", gpus=8))
    decline(cloud)
    cloud.boot()

    cloud.wait("5m")
    cloud.submit(job("second", gpus=8))
    assert asked(cloud, "requested") == [("west", "plain")]
    cloud.boot()
    cloud.wait("2h")
    cloud.submit(job("third", gpus=8))
    assert asked(cloud, "requested") == [("east", "plain")]


def test_a_shortage_does_not_outweigh_a_wide_gap_in_price():
    cloud = two_clouds(dear=8)
    cloud.submit(job("first", gpus=8))
    decline(cloud)
    cloud.boot()

    cloud.wait("5m")
    cloud.submit(job("second", gpus=8))

    assert asked(cloud, "requested") == [("east", "plain")]


@pytest.mark.parametrize(
    ("size", "terms", "site"),
    [
        ("10GiB", {}, "east"),
        ("1TiB", {"speed": "100GiB"}, "west"),
        ("1TiB", {"price": 0, "speed": "100MiB"}, "west"),
    ],
    ids=["small", "dear to move", "slow to move"],
)
def test_work_goes_to_its_data_when_moving_that_costs_more_than_it_saves(size, terms, site):
    cloud = two_clouds()
    cloud.submit(bucket("corpus", size, "west", **terms))

    cloud.submit(job("train", gpus=8, data=["corpus"]))

    assert asked(cloud) == [(site, "plain")]


def test_work_that_is_bound_to_a_site_makes_no_other_site_grow():
    cloud = two_clouds(node("own", labels={"site": "lab"}), east=(PLAIN, reserved(2)))
    cloud.submit(bucket("records", "1GiB", "lab", sites=["lab"]))
    cloud.submit(bucket("theirs", "1GiB", "west", sites=["west"]))
    cloud.run(job("busy", gpus=8))

    cloud.submit(job("a", gpus=8, data=["records"]), job("b", gpus=8, selector={"site": "lab"}))
    cloud.wait("3h")
    assert not cloud.machines()
    cloud.submit(job("c", gpus=8, data=["theirs"]))
    assert asked(cloud) == [("west", "plain")]


def test_why_and_the_pools_say_how_the_choice_was_made():
    cloud = two_clouds()
    cloud.submit(bucket("corpus", "1000GiB", "west", speed="1000MiB"))

    cloud.submit(job("train", gpus=8, data=["corpus"], max_duration="1h"))

    choice = (
        "the cheapest: 54.71 to rent a node for 1h of work, ready in 22m4s. Next was east (plain): "
        "43.77 to rent a node for 1h of work, 90.00 to fetch the data, ready in 22m4s"
    )
    assert cloud.view("west").machines[0].choice == choice
    assert cloud.why("train").reason.endswith(f"the node was asked for as {choice}")
