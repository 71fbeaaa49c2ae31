"""Jobs on a schedule. The clock of these clusters starts just after midnight UTC."""

from datetime import UTC

import pytest

from harness import core
from harness.core import job, node
from tidelane.model.calendar import format_moment, parse_moment
from tidelane.model.errors import Refused
from tidelane.model.events import Cancel, RunReviewed
from tidelane.model.records import template_of
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import HOUR


class Cluster(core.Cluster):
    """It lets each run through, as a server does if no grant or policy has changed."""

    def step(self, *sent):
        decision = super().step(*sent)
        runs = [*self.state.arrays.values(), *self.state.workloads.values()]
        if reviews := [RunReviewed(run.id) for run in runs if template_of(run).refusal]:
            super().step(*reviews)
        return decision


def hours_started(cluster):
    return [event.time_ns / HOUR for event in cluster.timeline if event.event == "started"]


def test_it_runs_again_after_a_failure_and_a_restart_until_it_is_cancelled():
    cluster = Cluster(node("a"))
    cluster.submit(job("nightly", cron="0 2 * * *", timezone="Europe/Berlin"))
    cluster.wait("2h")
    first = cluster.workload("nightly").id
    cluster.finish("nightly", exit_code=1)
    assert f"its last run was {first}, which ended as failed" in cluster.reason("nightly")

    cluster.restart()
    cluster.wait("1d")
    cluster.cancel("nightly")
    cluster.wait("2d")

    assert hours_started(cluster) == [1, 25]


def test_a_run_does_not_start_before_it_has_been_reviewed():
    cluster = core.Cluster(node("a"))
    cluster.submit(job("report", cron="@hourly"))
    cluster.wait("1h")
    cluster.finish("report")

    cluster.restart()
    cluster.wait("2h")
    assert cluster.running == set()

    cluster.send(RunReviewed(cluster.workload("report").id))
    assert cluster.running == {"report"}


def test_times_that_pass_while_it_runs_are_skipped():
    cluster = Cluster(node("a"))
    cluster.submit(job("slow", cron="@hourly"))
    cluster.wait("210m")
    cluster.finish("slow")
    cluster.wait("1h")

    assert hours_started(cluster) == [1, 4]


def test_a_sweep_runs_again_once_all_its_jobs_have_ended():
    cluster = Cluster(node("a"))
    cluster.submit(job("grid", cron="@hourly", sweep={"LR": [1, 2]}))
    cluster.wait("1h")
    cluster.finish("grid.0")
    cluster.wait("1h")
    cluster.finish("grid.1")
    cluster.wait("1h")
    cluster.send(Cancel(next(reversed(cluster.state.arrays))))
    cluster.wait("3h")

    assert hours_started(cluster) == [1, 1, 3, 3]


def test_cancelling_a_sweeps_jobs_one_by_one_ends_its_schedule():
    cluster = Cluster(node("a"))
    cluster.submit(job("grid", cron="@hourly", array=2))

    cluster.cancel("grid.0")
    cluster.cancel("grid.1")
    cluster.wait("3h")

    assert hours_started(cluster) == []


def test_a_spec_applied_while_a_run_is_stopping_leaves_one_schedule():
    cluster = Cluster(node("a"))
    cluster.submit(job("report", cron="0 1 * * *", max_duration="10m"))
    cluster.wait("65m")
    cluster.ignoring.add("report")
    cluster.wait("5m")

    cluster.submit(job("report", cron="0 5 * * *", max_duration="10m"))
    cluster.ignoring.clear()
    cluster.send()
    cluster.wait("2d")

    assert hours_started(cluster) == [1, 5, 29]


def test_a_time_that_the_clocks_skip_still_gets_its_run():
    spec = parse_spec(job("nightly", cron="30 2 * * *", timezone="Europe/Berlin"))

    at_ns = spec.next_run_ns(parse_moment("2027-03-27T12:00", UTC))

    assert format_moment(at_ns, UTC) == "2027-03-28T01:00:00+00:00"


@pytest.mark.parametrize("cron", ["daily", "0 2 31 2 *", "61 * * * *", "* * * * * *"])
def test_what_is_no_schedule_is_refused(cron):
    with pytest.raises(Refused, match="is not a schedule"):
        parse_spec(job("nightly", cron=cron))
