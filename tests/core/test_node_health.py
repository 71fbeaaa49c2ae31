import pytest

from harness.core import Cluster, job, node, service
from tidelane.model.errors import Refused
from tidelane.model.events import Drain, NodeChecked, Undrain
from tidelane.model.specs.parsing import parse_spec
from tidelane.server.node_status import node_status

FAULT = "health check disks: /scratch is read-only"


def closed(cluster):
    return {name for name, each in cluster.state.nodes.items() if each.closed}


def jobs_on(cluster, name):
    there = cluster.state.node_infos[name].allocations.values()
    return [cluster.state.workloads[each.workload].name for each in there]


def fail_all_on(cluster, *names, rounds=1):
    for _ in range(rounds):
        for failing in [each for name in names for each in jobs_on(cluster, name)]:
            cluster.finish(failing, exit_code=1)


def test_a_job_that_breaks_every_node_is_forgiven_only_three_times():
    cluster = Cluster(*map(node, "abcdef"))
    cluster.run(job("fills-disks"))

    for _ in range(4):
        cluster.finish("fills-disks", exit_code=1, node_fault=FAULT)

    assert cluster.state_of("fills-disks") == "failed"
    assert len(closed(cluster)) == 4


def test_a_job_that_never_launched_is_queued_again_however_often():
    cluster = Cluster(*map(node, "abcdefgh"))
    cluster.run(job("train"))

    for _ in range(7):
        cluster.finish("train", exit_code=None, launched=False, fault="x", node_fault=FAULT)

    assert cluster.running == {"train"}


def test_a_passing_check_opens_only_what_a_check_closed():
    cluster = Cluster(node("a"), node("b"))
    cluster.send(NodeChecked("a", FAULT), NodeChecked("b", FAULT), Drain("b"))
    with pytest.raises(Refused, match="opens by itself"):
        cluster.send(Undrain("a"))

    cluster.send(NodeChecked("a"), NodeChecked("b"))

    assert closed(cluster) == {"b"}


@pytest.mark.parametrize("closure", ["drain", "maintenance"])
def test_a_node_that_fails_its_check_stays_closed_when_its_repair_ends(closure):
    cluster = Cluster(node("a"))
    if closure == "drain":
        cluster.send(Drain("a"))
    else:
        cluster.submit({"type": "reservation", "name": "repair", "selector": {}, "lasts": "1h"})
    cluster.send(NodeChecked("a", FAULT))
    cluster.submit(service("chat"))
    cluster.restart()
    assert node_status(cluster.state.nodes["a"]).reason.endswith(f"; it fails {FAULT}")

    cluster.wait("1h")
    if closure == "drain":
        cluster.send(Undrain("a"))

    assert cluster.state.nodes["a"].closed == FAULT
    assert not cluster.state.allocations
    cluster.send(NodeChecked("a"))
    assert cluster.running == {"chat"}


def test_a_check_that_no_node_would_run_is_warned_of():
    cluster = Cluster(node("a", labels={"site": "lab"}))
    check = {"type": "healthcheck", "name": "disks", "run": "true"}

    [right] = cluster.submit(check | {"selector": {"site": "lab"}})
    [typo] = cluster.submit(check | {"selector": {"stie": "lab"}})

    assert not right.warnings
    assert "no node matches" in typo.warnings[0]


@pytest.mark.parametrize(
    ("field", "value", "words"), [("timeout", "1h", "limit of 10m"), ("every", "0s", "least 1s")]
)
def test_a_checks_limits_are_given_as_durations(field, value, words):
    with pytest.raises(Refused, match=words):
        parse_spec({"type": "healthcheck", "name": "disks", "run": "true", field: value})


@pytest.mark.parametrize("evidence", ["succeeds", "keeps running"])
def test_a_node_that_fails_a_sweep_which_works_elsewhere_is_closed_for_an_hour(evidence):
    cluster = Cluster(node("bad", gpus=1), node("good", gpus=1))
    cluster.submit(job("sweep", array="0..99"))
    fail_all_on(cluster, "bad", rounds=6)
    assert not closed(cluster)

    if evidence == "succeeds":
        cluster.finish(*jobs_on(cluster, "good"))
    else:
        cluster.wait("2m")
        fail_all_on(cluster, "bad")

    assert closed(cluster) == {"bad"}
    assert "jobs like them work on other nodes" in cluster.state.nodes["bad"].closed
    cluster.wait("1h")
    assert not closed(cluster)


def test_a_sweep_that_fails_everywhere_or_now_and_then_closes_nothing():
    cluster = Cluster(node("a"), node("b"), node("c"))
    cluster.submit(job("sweep", array="0..99"))
    cluster.wait("5m")

    fail_all_on(cluster, "a", "b", "c", rounds=2)
    cluster.finish(jobs_on(cluster, "b")[0])

    assert not closed(cluster)


def test_one_user_who_debugs_on_one_node_does_not_close_it():
    cluster = Cluster(node("a"), node("b"))
    for attempt in range(8):
        cluster.run(job(f"other{attempt}", run="true", node_list=["b"]))
        cluster.run(job(f"try{attempt}", run="python train.py", node_list=["a"]))
        cluster.finish(f"try{attempt}", exit_code=1)
        cluster.finish(f"other{attempt}")

    assert not closed(cluster)


@pytest.mark.parametrize(("nodes", "most"), [(1, 0), (3, 1), (20, 2)])
def test_failures_of_many_users_close_at_most_a_tenth_and_never_the_last_node(nodes, most):
    cluster = Cluster(*(node(f"n{n}", gpus=1) for n in range(nodes)))

    for n in range(40):
        cluster.run(job(f"j{n}", run=f"train {n}"), owner=f"user{n}")
        cluster.finish(f"j{n}", exit_code=1)

    assert len(closed(cluster)) == most
    cluster.send(*map(Undrain, closed(cluster)))
    assert not closed(cluster)


def test_a_success_ends_a_nodes_streak():
    cluster = Cluster(node("a"), node("b"))

    for n in range(12):
        cluster.run(job(f"j{n}", run=f"train {n}", node_list=["a"]), owner=f"user{n}")
        cluster.finish(f"j{n}", exit_code=int(n % 4 > 0))

    assert not closed(cluster)
