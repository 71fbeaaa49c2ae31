import pytest

from harness.core import Cluster, job, node, queue, service
from tidelane.model.errors import Refused
from tidelane.model.events import Drain, SetAdmissionHolds
from tidelane.model.records import AdmissionHold


def jobs(name, count, **fields):
    return [job(f"{name}{number}", queue=name, **fields) for number in range(count)]


def held_by(cluster, name):
    return sum(running.startswith(name) for running in cluster.running)


def test_borrowers_do_not_take_from_each_other():
    cluster = Cluster(node("a", gpus=6))
    cluster.submit(queue("a", guarantee=3), queue("b", guarantee=3), queue("c"))
    cluster.run(*jobs("a", 5), *jobs("c", 1))

    cluster.submit(job("more", queue="a"))
    cluster.wait("1h")

    assert cluster.evicted == []


def test_a_guarantee_is_lent_and_taken_back_whatever_the_cores():
    cluster = Cluster(node("n", gpus=1))
    cluster.submit(queue("a", guarantee=1), queue("b"))
    cluster.run(job("borrower", queue="b", cpu=100, priority=9))

    cluster.submit(job("owner", queue="a", cpu=100))

    assert cluster.running == {"owner"}


def test_reclaiming_stops_at_the_borrowers_own_guarantee():
    cluster = Cluster(node("n", gpus=4))
    cluster.submit(queue("a", guarantee=3), queue("b", guarantee=2))
    cluster.run(*jobs("b", 4))

    cluster.submit(job("wide", gpus=3, queue="a"))
    assert cluster.evicted == []

    cluster.submit(*jobs("a", 3))
    assert (held_by(cluster, "a"), held_by(cluster, "b")) == (2, 2)


def test_a_borrower_loses_a_whole_job_even_if_that_takes_it_below_its_guarantee():
    cluster = Cluster(node("n", gpus=4))
    cluster.submit(queue("a", guarantee=2), queue("b", guarantee=2))
    cluster.run(job("big", gpus=4, queue="b"))

    cluster.submit(job("small", queue="a"))
    cluster.wait("1h")

    assert cluster.evicted == ["big"]


def test_priority_does_not_reach_into_another_queues_guarantee_but_a_service_does():
    cluster = Cluster(node("n", gpus=1))
    cluster.submit(queue("a", guarantee=1))
    cluster.run(job("safe", queue="a"))

    cluster.submit(job("urgent", priority=1000))
    assert cluster.running == {"safe"}

    cluster.submit(service("chat"))
    assert cluster.running == {"chat"}


def test_nobody_is_evicted_for_a_job_whose_room_would_be_reclaimed_at_once():
    cluster = Cluster(node("a", gpus=2))
    cluster.submit(queue("owed", guarantee=2), queue("shielded", guarantee=1))
    cluster.run(job("small", queue="shielded"))
    cluster.submit(job("waiting", 2, queue="owed"))

    cluster.submit(job("urgent", 2, queue="shielded", priority=5))

    assert (cluster.state_of("small"), cluster.state_of("urgent")) == ("running", "pending")


def test_a_child_takes_back_its_parents_guarantee_from_outside():
    cluster = Cluster(node("n", gpus=2))
    cluster.submit(queue("lab", guarantee=2), queue("vision", parent="lab"), queue("other"))
    cluster.run(*jobs("other", 2))

    cluster.submit(*jobs("vision", 2))

    assert held_by(cluster, "vision") == 2


def test_guarantees_and_limits_go_by_model():
    cluster = Cluster(node("h", gpus=2), node("l", gpus=2, model="L4"))
    cluster.submit(queue("a", guarantee={"l4": 1}, limit={"H100": 1}), queue("b"))
    cluster.run(*jobs("b", 4))

    cluster.submit(*jobs("a", 4))
    assert cluster.gpus("a0").keys() == {"l"}
    for name in ("b0", "b1", "b2", "b3"):
        cluster.cancel(name)

    assert held_by(cluster, "a") == 3


def test_a_parents_limit_binds_its_children_together():
    cluster = Cluster(node("n"))
    cluster.submit(queue("lab", limit=3), queue("a", parent="lab"), queue("b", parent="lab"))

    cluster.submit(*jobs("a", 3), *jobs("b", 3))

    assert len(cluster.running) == 3
    assert cluster.reason("b2") == "queue lab holds 3 of its limit of 3 GPUs, and it needs 1 more"


def test_at_its_limit_a_queue_makes_room_from_its_own_lower_work_once_that_has_left():
    cluster = Cluster(node("n"))
    cluster.submit(queue("a", limit=1))
    cluster.run(job("low", queue="a"), job("bystander"))
    cluster.ignoring.add("low")

    cluster.submit(job("high", queue="a", priority=1))
    assert cluster.gpus("high") == {}
    cluster.finish("low", 143, stopped=True)

    assert cluster.running == {"high", "bystander"}


def test_a_job_above_its_queues_limit_is_refused():
    cluster = Cluster(node("n"))

    with pytest.raises(Refused, match="queue a has a limit of 2"):
        cluster.submit(queue("a", limit=2), job("big", gpus=4, queue="a"))


def test_queues_share_by_weight():
    cluster = Cluster(node("n", gpus=8))

    cluster.submit(queue("a", weight=3), queue("b"), *jobs("a", 8), *jobs("b", 8))

    assert (held_by(cluster, "a"), held_by(cluster, "b")) == (6, 2)


def test_a_queue_that_is_heavy_on_cores_gets_fewer_gpus():
    cluster = Cluster(node("n", gpus=6, cpu=60))

    cluster.submit(queue("a"), queue("b"), *jobs("a", 6, cpu=20), *jobs("b", 6, cpu=1))

    assert (held_by(cluster, "a"), held_by(cluster, "b")) == (2, 4)


@pytest.mark.parametrize(("idle", "first"), [("1h", "b0"), ("9d", "a0")])
def test_past_use_counts_across_a_restart_and_fades(idle, first):
    cluster = Cluster(node("n", gpus=1))
    cluster.submit(queue("a"), queue("b"))
    for name, lasts, then in (("a", "1d", idle), ("b", "1h", "11m")):
        cluster.run(job(f"earlier-{name}", queue=name))
        cluster.wait(lasts)
        cluster.finish(f"earlier-{name}")
        cluster.wait(then)
    cluster.run(job("recent"))
    cluster.restart()

    cluster.submit(*jobs("b", 1), *jobs("a", 1))
    cluster.finish("recent")

    assert cluster.running == {first}


def test_work_that_never_yields_needs_a_guarantee_and_stays_within_it():
    cluster = Cluster(node("n"))
    with pytest.raises(Refused, match="needs an admin, or a guarantee"):
        cluster.submit(job("firm", preemption="never"))

    cluster.submit(queue("a", guarantee=1), *jobs("a", 2, preemption="never"))

    assert cluster.running == {"a0"}
    assert "cannot borrow" in cluster.reason("a1")


def test_an_embargo_holds_new_work_until_it_is_lifted():
    cluster = Cluster(node("n"))
    cluster.send(
        SetAdmissionHolds((AdmissionHold("e", "the budget is spent", "starting", owner="ada"),))
    )

    cluster.submit(job("held"))
    cluster.run(job("free"), owner="bob")
    assert cluster.reason("held") == "the budget is spent"

    cluster.send(SetAdmissionHolds(()))
    assert "held" in cluster.running


def test_interactive_work_starts_ahead_of_batch_work():
    cluster = Cluster(node("n", gpus=1))
    cluster.run(job("first"))
    cluster.submit(job("batch"), job("notebook", idle_timeout="1h"))

    cluster.finish("first")

    assert cluster.running == {"notebook"}


def test_a_drained_job_keeps_its_part_of_the_limit_from_a_younger_one():
    cluster = Cluster(node("a", gpus=1))
    cluster.submit(queue("lab", limit=1))
    cluster.run(job("old", queue="lab"))
    cluster.send(node("b", gpus=2))
    cluster.run(job("filler", priority=-1))
    cluster.submit(job("young", queue="lab"))

    cluster.send(Drain("a"))

    assert cluster.running == {"old", "filler"}


def test_a_model_that_no_node_has_is_applied_with_a_warning():
    cluster = Cluster(node("a"))

    right, wrong = cluster.submit(queue("a", limit={"H100": 4}), queue("b", limit={"H10O": 4}))

    assert right.warnings == []
    assert wrong.warnings == [
        "no node has a GPU model or a resource named H10O now. There are: H100."
    ]


def test_guarantees_that_add_up_to_more_than_the_limit_above_them_get_a_warning():
    cluster = Cluster(node("a"))
    [_, first] = cluster.submit(queue("lab", limit=4), queue("a", parent="lab", guarantee=3))

    [second] = cluster.submit(queue("b", parent="lab", guarantee={"H100": 2}))

    assert first.warnings == []
    assert "below lab are guaranteed 5 GPUs, and its limit is 4" in second.warnings[0]


def test_a_queues_training_does_not_cost_its_service_the_guarantee():
    cluster = Cluster(node("a", 2))
    cluster.run(
        queue("lab", guarantee=2),
        service("chat", replicas=2, gpu_memory="20GiB", queue="lab"),
        job("train", gpus=2, gpu_memory="20GiB", queue="lab"),
    )

    cluster.submit(service("urgent", replicas=1, priority=1))

    assert cluster.running == {"chat", "train"}
    assert len(cluster.allocations("chat")) == 2


def test_priority_does_not_take_a_parent_below_its_guarantee_through_two_children():
    cluster = Cluster(node("a", 4))
    queues = queue("lab", guarantee=3), queue("x", parent="lab"), queue("y", parent="lab")
    cluster.run(*queues, *(job(f"{name}{n}", queue=name) for n in (0, 1) for name in "xy"))

    cluster.submit(job("urgent", gpus=2, priority=1))

    assert (cluster.evicted, cluster.state_of("urgent")) == ([], "pending")


def test_a_child_takes_back_its_guarantee_from_a_sibling_that_reclaimed_it_for_their_parent():
    cluster = Cluster(node("n", gpus=4))
    cluster.submit(queue("lab"), *(queue(name, parent="lab", guarantee=2) for name in "ab"))
    cluster.run(queue("other"), *jobs("other", 4))
    cluster.submit(job("gate", gpus=0), *jobs("b", 2, after="gate"))
    cluster.run(*jobs("a", 4))

    cluster.finish("gate")

    assert (held_by(cluster, "a"), held_by(cluster, "b")) == (2, 2)


def test_priority_preempts_work_of_its_own_queue_that_a_reclaim_started():
    cluster = Cluster(node("n", gpus=2))
    cluster.run(queue("a", guarantee=1), queue("other"), *jobs("other", 2))
    cluster.run(job("low", queue="a"))

    cluster.run(job("high", gpus=2, queue="a", priority=1))

    assert cluster.evicted.count("low") == 1


def test_a_gang_takes_the_rack_whose_model_its_quota_covers():
    models = {"h1": "H100", "h2": "H100", "l1": "L4", "l2": "L4", "l3": "L4"}
    cluster = Cluster(*(node(n, 2, model, labels={"rack": n[0]}) for n, model in models.items()))

    cluster.run(queue("a", limit={"H100": 2}), job("gang", 2, nodes=2, within="rack", queue="a"))

    assert cluster.gpus("gang").keys() < {"l1", "l2", "l3"}
