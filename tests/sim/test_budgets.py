"""Budgets, idle time-outs and policies act in a simulation as they do live."""

import pytest

from harness.sim import Run, job, nodes, service, settings
from tidelane.model.errors import Refused

HOUR, DAY = 3600, 86_400
AT_ONCE = {"start": "0s"}


def budget(action, **fields):
    return {"type": "budget", "name": "lab", "action": action, **(fields or {"gpu_hours": 100})}


def test_a_budget_warns_and_then_stops_the_job_that_spends_it(tmp_path):
    run = Run(tmp_path, nodes(), budget("stop"), job("train", "40h", gpus=4))

    assert run.times("budget/lab", "warning") == [20 * HOUR]
    assert run.times("budget/lab", "exhausted") == [25 * HOUR]
    assert run.times("train", "finished") == pytest.approx([25 * HOUR], abs=1)
    assert run.result.extras["budgets"][0]["spent"] == pytest.approx(100, abs=0.01)


def test_work_without_gpus_spends_a_budget(tmp_path):
    price = {"type": "price", "name": "hosts", "cpu": 0.5, "memory": 0.125}
    prepare = job("prepare", "40h", gpus=0, cpu=16, memory="16GiB")

    run = Run(tmp_path, nodes(cpu=64, memory="1TiB"), price, budget("stop", amount=100), prepare)

    assert run.times("prepare", "finished") == pytest.approx([10 * HOUR], abs=1)


def test_a_held_job_starts_when_the_period_begins_anew(tmp_path):
    first = job("first", "30h", gpus=4, simulate=AT_ONCE)
    late = job("late", "1h", simulate={"submit": "26h"})

    run = Run(tmp_path, nodes(), budget("hold"), first, late, settings(begins="2027-02-20"))

    assert run.times("first", "finished") == [30 * HOUR]
    assert run.times("late", "started") == [9 * DAY]


def test_a_budget_that_only_warns_holds_nothing(tmp_path):
    late = job("late", "1h", simulate={"submit": "26h"})

    run = Run(tmp_path, nodes(), budget("warn"), job("first", "30h", gpus=4), late)

    assert run.times("late", "started") == [26 * HOUR]
    assert run.result.extras["budget_warnings"] == 2


def test_a_run_ends_although_a_job_is_held_in_every_period(tmp_path):
    run = Run(
        tmp_path, nodes(), budget("hold", gpu_hours=0), job("late", "1h", simulate={"submit": "1h"})
    )

    assert run.story("late") == ["submitted"]


def test_money_is_counted_at_the_price_of_the_simulated_date(tmp_path):
    usual = {"type": "price", "name": "usual", "price": 1}
    raised = {"type": "price", "name": "raised", "price": 3, "since": "2024-01-01T10:00"}

    run = Run(tmp_path, nodes(), usual, raised, budget("stop", amount=40), job("train", "40h"))

    assert run.times("budget/lab", "exhausted") == [20 * HOUR]


def test_a_job_does_not_pay_for_the_time_in_which_requests_pause_it(tmp_path):
    queue = {"type": "queue", "name": "research"}
    chat = service(tmp_path, "chat", [(0, 0.5), (DAY, 0.5)], replicas=1, gpu_memory="30GiB")
    train = job("train", "40h", gpu_memory="30GiB", queue="research")

    run = Run(
        tmp_path, nodes(gpus=1), queue, budget("stop", gpu_hours=5, queue="research"), chat, train
    )

    assert run.times("budget/lab", "exhausted") == pytest.approx([10 * HOUR], rel=0.01)


def test_an_idle_notebook_is_warned_and_then_gives_its_gpus_to_a_pending_job(tmp_path):
    notebook = job("notebook", "2h", 8, {"then": "idle", **AT_ONCE}, idle_timeout="30m")

    run = Run(tmp_path, nodes(), notebook, job("train", "1h", simulate={"submit": "1h"}))

    assert run.times("notebook", "warned") == [2 * HOUR + 25 * 60]
    assert run.times("train", "started") == pytest.approx([2.5 * HOUR], abs=1)


def test_without_a_timeout_an_idle_job_holds_its_gpus_and_does_no_work(tmp_path):
    notebook = job("notebook", "1h", 8, {"then": "idle", **AT_ONCE})

    result = Run(tmp_path, nodes(), notebook, settings(until="4h")).result

    assert (result.allocation, result.goodput) == (1, 0.25)


def test_a_policy_fills_in_its_defaults(tmp_path):
    policy = {"type": "policy", "name": "short", "defaults": {"max_duration": "1h"}}

    run = Run(tmp_path, nodes(), policy, job("train", "5h"))

    assert run.times("train", "failed") == pytest.approx([HOUR], abs=1)


def test_a_workload_that_a_policy_refuses_is_not_simulated(tmp_path):
    policy = {"type": "policy", "name": "low", "validate": "workload.priority < 5"}

    with pytest.raises(Refused, match=r"scenario.yaml:5.*policy low refuses train"):
        Run(tmp_path, nodes(), policy, job("train", "5h", priority=9))
