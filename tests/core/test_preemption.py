from harness.core import Cluster, job, node, service


def test_only_the_lowest_priority_job_makes_room():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(job("low", priority=0), job("medium", priority=5))

    cluster.submit(job("high", priority=9))

    assert cluster.evicted == ["low"]
    assert cluster.running == {"medium", "high"}


def test_nobody_is_evicted_for_a_job_that_would_still_not_fit():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(job("low"), job("top", priority=9))

    cluster.submit(job("high", gpus=2, priority=5))

    assert (cluster.running, cluster.evicted) == ({"low", "top"}, [])


def test_the_room_is_kept_for_the_preemptor_while_its_victim_leaves():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(job("low"))
    cluster.ignoring.add("low")

    cluster.submit(job("high", gpus=2, priority=9), job("small"))
    assert cluster.running == set()

    cluster.finish("low", 143, stopped=True)
    assert cluster.running == {"high"}


def test_the_job_that_would_lose_least_goes():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(job("saved"), job("unsaved"))
    cluster.wait("1h")
    cluster.report("saved", saved_ns=cluster.now)

    cluster.submit(job("high", priority=1))

    assert cluster.evicted == ["saved"]


def test_a_job_that_finishes_just_as_it_is_evicted_does_not_run_again():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("low"))
    cluster.ignoring.add("low")
    cluster.submit(job("high", priority=1))

    cluster.finish("low", 0, stopped=False)

    assert cluster.state_of("low") == "succeeded"


def test_a_service_outranks_a_job_of_any_priority():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("train", priority=1000))

    cluster.submit(service("chat"))

    assert cluster.evicted == ["train"]


def test_a_job_that_can_offload_is_not_evicted_and_comes_back():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("train", offload="torch"))

    cluster.submit(service("chat"))
    assert cluster.state_of("train") == "offloaded"
    cluster.cancel("chat")

    assert cluster.running == {"train"}
    assert cluster.evicted == []


def test_an_offload_that_is_late_falls_to_eviction():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("train", offload="torch"))
    cluster.ignoring.add("train")
    cluster.submit(service("chat", deadline="5s"))

    cluster.wait("6s")

    assert cluster.state_of("train") == "stopping"
