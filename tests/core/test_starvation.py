import pytest

from harness.core import Cluster, job, node, queue, service


def small_jobs_pass_for(cluster, big, **fields):
    """How many times a one-GPU job takes the place of another before `big` starts, up to 20."""
    for number in range(20):
        cluster.wait("5m")
        cluster.submit(job(f"small{number}", **fields))
        cluster.finish(min(name for name in cluster.running if name.startswith(("first", "small"))))
        if big in cluster.running:
            return number
    return 20


@pytest.mark.parametrize("rival", ["a", "b"])
def test_small_jobs_do_not_keep_a_large_one_from_their_shared_limit(rival):
    cluster = Cluster(node("m"), node("n"))
    cluster.submit(queue("lab", limit=4), queue("a", parent="lab"), queue("b", parent="lab"))
    cluster.run(job("first", queue=rival))
    cluster.submit(job("big", gpus=4, queue="a"))

    assert small_jobs_pass_for(cluster, "big", queue=rival) == 1


def at_its_limit(**fields):
    cluster = Cluster(node("n"))
    cluster.submit(queue("lab", limit=4), queue("a", parent="lab"))
    cluster.run(job("first", queue="a", **fields))
    cluster.submit(job("big", gpus=4, queue="a"))
    cluster.wait("11m")
    return cluster


def test_a_job_is_told_for_whom_the_limit_is_kept_and_starts_when_that_one_is_cancelled():
    cluster = at_its_limit()

    cluster.submit(job("small", queue="a"))
    assert "holds 1 of its limit of 4 GPUs, and 4 are reserved for big" in cluster.reason("small")

    cluster.cancel("big")
    assert cluster.running == {"first", "small"}


def test_jobs_that_do_no_harm_use_the_part_of_a_limit_that_is_kept():
    cluster = at_its_limit(max_duration="1h")

    cluster.submit(job("long", queue="a", max_duration="2h"), job("outside"))
    cluster.submit(job("short", queue="a", max_duration="30m"), job("low", queue="a", priority=-1))
    assert cluster.running == {"first", "short", "low", "outside"}

    cluster.wait("50m")
    assert cluster.running == {"big", "outside"}


def test_a_queue_that_is_owed_its_guarantee_passes_a_job_that_waits_for_the_limit():
    cluster = at_its_limit()

    cluster.submit(queue("b", parent="lab", guarantee=1), job("owed", queue="b"))

    assert "owed" in cluster.running


def test_no_limit_is_kept_for_a_job_that_a_service_leaves_too_little():
    cluster = Cluster(node("n"))
    cluster.submit(queue("a", limit=4), service("chat", queue="a"), job("big", gpus=4, queue="a"))
    cluster.wait("1h")

    cluster.submit(job("small", queue="a"))

    assert cluster.running == {"chat", "small"}


def test_jobs_that_the_fleet_cannot_hold_do_not_cost_another_its_reservation():
    cluster = Cluster(node("m", gpus=2), node("n", gpus=2))
    cluster.run(job("first"))
    cluster.submit(*(job(f"vast{nodes}", nodes=nodes) for nodes in range(3, 8)))
    cluster.submit(job("big", gpus=2, nodes=2))

    assert "ahead of it" not in cluster.why("big").reason
    assert small_jobs_pass_for(cluster, "big") == 1


def test_a_job_that_the_fleet_cannot_hold_does_not_stop_moves_for_another():
    cluster = Cluster(node("m", gpus=2))
    cluster.run(job("p"), job("filler"))
    cluster.send(node("n", gpus=2))
    cluster.run(job("q"))
    cluster.finish("filler")

    cluster.submit(job("vast", nodes=3), job("big", gpus=2))
    cluster.wait("2m")

    assert cluster.running == {"p", "q", "big"}


@pytest.mark.parametrize(
    ("there", "here"),
    [
        ({"gpu": "H100:2"}, {"gpu": "L4:1"}),
        ({"gpu": 2, "selector": {"node": "m"}}, {"selector": {"node": "n"}}),
    ],
)
def test_a_job_that_waits_for_other_nodes_does_not_cost_another_its_reservation(there, here):
    cluster = Cluster(node("m", gpus=2), node("n", gpus=2, model="L4"))
    cluster.run(job("hog", **there), job("first", **here))
    cluster.submit(job("older", **there), job("big", **(here | {"gpu": "L4:2"})))

    assert small_jobs_pass_for(cluster, "big", **here) == 1


@pytest.mark.parametrize("limit", [{}, {"limit": 17}])
@pytest.mark.parametrize("rare", [{"gpus": "A100:1"}, {"resources": {"qpu": 1}}])
def test_a_job_that_waits_for_something_rare_leaves_the_reservation_to_the_next(rare, limit):
    cluster = Cluster(node("m"), node("n"), node("rare", 1, model="A100", resources={"qpu": 1}))
    cluster.submit(queue("a", **limit))
    cluster.run(job("hog", **rare))
    cluster.submit(job("stuck", queue="a", **rare))
    cluster.run(job("first", "H100:2", queue="a"))
    cluster.submit(job("big", 8, nodes=2, queue="a"))

    assert small_jobs_pass_for(cluster, "big", gpus="H100:2", queue="a") <= 3


@pytest.mark.parametrize("sibling_gpus", [1, 8])
def test_a_job_at_its_own_limit_leaves_the_parents_to_its_siblings(sibling_gpus):
    cluster = Cluster(node("m"), node("n"))
    cluster.submit(queue("lab", limit=16), queue("b", parent="lab"))
    cluster.submit(queue("a", parent="lab", limit=8, guarantee=4))
    cluster.submit(*(job(name, 8, queue="a", priority=1) for name in ("a0", "a1")))
    cluster.wait("11m")

    cluster.submit(*(job(name, sibling_gpus, queue="b") for name in ("b0", "b1")))
    cluster.finish("b0")

    assert cluster.running == {"a0", "b1"}


def test_a_job_that_waits_for_a_licence_leaves_the_gpus_to_others():
    cluster = Cluster(node("m", resources={"licence": 2}), node("n"))
    cluster.submit(queue("a", limit={"gpu": 9, "licence": 1}))
    cluster.submit(*(job(f"j{n}", n, queue="a", resources={"licence": 1}) for n in (1, 8)))
    cluster.wait("11m")

    cluster.submit(job("unlicensed", queue="a"))

    assert cluster.running == {"j1", "unlicensed"}
