"""Holds, begin times and edits."""

import random
from contextlib import suppress

import pytest

from harness.core import Cluster, job, node, queue
from tidelane.core.invariants import check_limits
from tidelane.model.errors import Forbidden, Refused
from tidelane.model.events import Edit, SetHeld, SetOnHold, Undeclare
from tidelane.model.records import template_of
from tidelane.model.specs.parsing import revised
from tidelane.model.units import HOUR, SECOND


def id_of(cluster, name):
    return next(reversed(cluster.state.by_name["ada", name]), None) or cluster.workload(name).id


def edit(cluster, name, admin=False, **fields):
    id_ = id_of(cluster, name)
    spec = template_of(cluster.state.submitted(id_)).spec
    return cluster.send(Edit(id_, spec, revised(spec, **fields), admin, "begin" in fields))[0][0]


def hold(cluster, name, on_hold=True, user="ada"):
    cluster.send(SetOnHold(id_of(cluster, name), on_hold, user, admin=user == "root"))


def test_a_job_on_hold_lets_others_pass_and_starts_when_released():
    cluster = Cluster(node("a", gpus=2))
    cluster.submit(job("first", hold=True), job("second"))
    cluster.restart()
    assert (cluster.running, cluster.reason("first")) == ({"second"}, "put on hold by its owner")

    hold(cluster, "first", False)

    assert cluster.running == {"first", "second"}


def test_a_hold_lets_a_running_job_go_on_but_not_start_again():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("train"))
    hold(cluster, "train")
    assert cluster.running == {"train"}

    cluster.run(job("urgent", priority=5))
    cluster.finish("urgent")

    assert cluster.state_of("train") == "pending"


def test_a_hold_takes_back_a_nomination():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("slow"))
    cluster.ignoring.add("slow")
    cluster.submit(job("urgent", priority=5))

    hold(cluster, "urgent")
    cluster.ignoring.clear()
    cluster.send()

    assert cluster.running == {"slow"}


def test_only_an_admin_lifts_an_admins_hold_even_inside_an_array():
    cluster = Cluster(node("a", gpus=4))
    cluster.submit(job("sweep", array=3, hold=True))
    hold(cluster, "sweep.1", user="root")

    hold(cluster, "sweep", False)
    with pytest.raises(Forbidden, match="an admin has put"):
        hold(cluster, "sweep.1", False)
    assert cluster.running == {"sweep.0", "sweep.2"}

    hold(cluster, "sweep", False, user="root")
    assert "sweep.1" in cluster.running


def test_a_job_waits_for_its_begin_time_through_a_restart():
    cluster = Cluster(node("a"))
    cluster.submit(job("night", begin="2h"), job("dated", begin="1971-01-01T00:00+01:00"))
    assert cluster.reason("night") == "waits for its begin time, in 2h"
    assert cluster.why("night").expected_start_at == (cluster.now + 2 * HOUR) / SECOND

    cluster.wait("119m")
    cluster.restart()
    assert cluster.running == set()
    cluster.wait("1m")
    assert cluster.running == {"night"}

    edit(cluster, "dated", begin="0s")
    assert cluster.running == {"night", "dated"}


def test_a_raised_priority_keeps_the_id_and_the_dependants():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("first"))
    cluster.submit(job("second"), job("eval", after=["second"]))
    id_ = cluster.workload("second").id

    edit(cluster, "second", priority=3)

    assert (cluster.running, cluster.workload("second").id) == ({"second"}, id_)
    cluster.finish("second")
    cluster.finish("first")
    assert cluster.running == {"eval"}


def test_applying_a_changed_job_replaces_it_even_if_an_edit_would_do():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("first"))
    [created] = cluster.submit(job("second"))

    [applied] = cluster.submit(job("second", retries=2))

    assert (applied.action, applied.id == created.id) == ("replaced", False)
    assert "tidelane edit" in applied.warnings[0]
    with pytest.raises(Refused, match=r"Add --replace.*tidelane edit"):
        cluster.submit(job("first", retries=2))


def test_a_node_that_nobody_knows_is_named_in_a_warning():
    cluster = Cluster(node("gpu-1"))

    [typo] = cluster.submit(job("typo", exclude_nodes=["gpu1"]))
    [right] = cluster.submit(job("right", node_list=["gpu-1"]))

    assert ('"gpu1"' in typo.warnings[0], right.warnings) == (True, [])


def test_lowering_a_running_jobs_priority_lets_another_preempt_it():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("first", priority=5))
    cluster.submit(job("second", priority=3))

    edit(cluster, "first", priority=0)

    assert cluster.evicted == ["first"]


def test_the_file_that_a_job_came_from_neither_undoes_an_edit_nor_runs_it_again():
    cluster = Cluster(node("a"))
    cluster.run(job("train", max_duration="2h"))
    edit(cluster, "train", priority=4)
    edit(cluster, "train", max_duration="1h")

    assert cluster.submit(job("train", max_duration="2h"))[0].action == "unchanged"
    cluster.finish("train")
    assert cluster.submit(job("train", max_duration="2h"))[0].action == "unchanged"
    assert cluster.workload("train").spec.priority == 4


def test_a_new_time_limit_counts_the_time_used_but_not_the_time_paused():
    cluster = Cluster(node("a"))
    cluster.run(job("train", max_duration="4h"))
    cluster.wait("30m")
    cluster.send(SetHeld(id_of(cluster, "train"), True))
    cluster.wait("5h")

    edit(cluster, "train", max_duration="1h")
    cluster.send(SetHeld(id_of(cluster, "train"), False))
    cluster.wait("29m")
    assert cluster.running == {"train"}
    cluster.wait("1m")

    assert cluster.reason("train") == "reached its time limit of 1h"


def test_only_an_admin_gives_a_running_job_more_time():
    cluster = Cluster(node("a"))
    cluster.run(job("train", max_duration="1h"))
    for more in ("2h", None):
        with pytest.raises(Refused, match="only an admin"):
            edit(cluster, "train", max_duration=more)

    edit(cluster, "train", admin=True, max_duration="2h")
    cluster.wait("119m")

    assert cluster.running == {"train"}


def test_a_job_moves_to_a_queue_that_could_hold_it_until_it_has_started():
    cluster = Cluster(node("a"))
    cluster.submit(queue("full", limit=2), queue("tiny", limit=1), admin=True)
    cluster.submit(job("first", gpus=2, queue="full"), job("second", gpus=2, queue="full"))

    with pytest.raises(Refused, match="has a limit of 1"):
        edit(cluster, "second", queue="tiny")
    with pytest.raises(Refused, match="has started"):
        edit(cluster, "first", queue="default")
    edit(cluster, "second", queue="default")

    assert cluster.running == {"first", "second"}


def test_an_edit_reaches_a_large_array_and_leaves_a_paused_job_paused():
    cluster = Cluster(node("a", gpus=1))
    cluster.submit(queue("other"), job("sweep", array=150), admin=True)
    cluster.wait("1s")
    cluster.send(SetHeld(id_of(cluster, "sweep.7"), True))

    applied = edit(cluster, "sweep", queue="other")
    cluster.restart()
    cluster.wait("1s")

    stayed = [w.name for w in cluster.state.workloads.values() if w.spec.queue == "default"]
    assert stayed == ["sweep.0"]
    assert applied.warnings == ["1 of its jobs had started, and stay as they were."]
    assert cluster.reason("sweep.7") == "paused by its owner"


def test_edits_of_an_array_and_of_its_job_are_never_mixed():
    """The priority was granted in one queue, and must not reach a job in another."""
    cluster = Cluster(node("a"))
    cluster.submit(queue("other"), job("sweep", array=2, hold=True), admin=True)
    edit(cluster, "sweep.1", queue="other")

    edit(cluster, "sweep", priority=50)

    spec = cluster.workload("sweep.1").spec
    assert (spec.queue, spec.priority) == ("default", 50)


def test_a_queue_stays_while_one_job_of_an_array_has_moved_into_it():
    cluster = Cluster(node("a"))
    cluster.submit(queue("other"), job("sweep", array=2, hold=True), admin=True)
    edit(cluster, "sweep.1", queue="other")

    with pytest.raises(Refused, match="queue other has 1 workload"):
        cluster.send(Undeclare("queue", "other"))


@pytest.mark.parametrize("seed", range(6))
def test_random_changes_of_mind_break_no_rule_and_strand_no_job(seed):
    pick = random.Random(seed).choice
    cluster = Cluster(node("a", gpus=2), node("b", gpus=2))
    cluster.submit(queue("capped", limit=2), queue("sure", guarantee=2), admin=True)
    choices = {
        "priority": [0, 1, 2],
        "queue": ["default", "capped", "sure"],
        "max_duration": [None, "20m", "2h"],
        "begin": ["0s", "15m"],
    }
    for turn in range(60):
        shape = pick([{}, {"array": 3}, {"nodes": 2}, {"nodes": "1..2"}, {"offload": "torch"}])
        if turn % 6 == 0:
            cluster.submit(job(f"j{turn}", **shape, **{f: pick(v) for f, v in choices.items()}))
        work = pick([*cluster.state.workloads.values(), *cluster.state.arrays.values()] or [None])
        if work is None:
            continue
        spec, field = template_of(work).spec, pick([*choices])
        edited = revised(spec, **{field: pick(choices[field])})
        change = Edit(work.id, spec, edited, pick([True, False]), field == "begin")
        flag = pick([True, False])
        cluster.ignoring = pick([set(), {template_of(work).name}])
        with suppress(Refused):
            cluster.send(
                pick([change, change, SetOnHold(work.id, flag, "ada"), SetHeld(work.id, flag)])
            )
        check_limits(cluster.state)
        pick([cluster.restart, lambda: cluster.wait("4m")])()

    cluster.ignoring = set()
    for _ in range(100):
        for work in [w for w in cluster.state.workloads.values() if not w.outcome]:
            with suppress(Refused):
                cluster.send(SetOnHold(work.id, False, "ada"), SetHeld(work.id, False))
        for name in cluster.running:
            cluster.finish(name)
        cluster.wait("5m")
    assert not cluster.state.workloads
