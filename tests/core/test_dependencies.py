import pytest

from harness.core import Cluster, job, node


def test_cancelling_a_waiting_job_of_an_array_keeps_the_limit_on_parallel_jobs():
    cluster = Cluster(node("a"))
    cluster.submit(job("sweep", array=4, array_parallel=1))

    cluster.cancel("sweep.1")
    assert cluster.running == {"sweep.0"}

    cluster.finish("sweep.0")
    assert cluster.running == {"sweep.2"}


def test_one_slow_job_of_an_array_holds_up_no_other():
    cluster = Cluster(node("a"))
    cluster.submit(job("sweep", array=7, array_parallel=2))

    for _ in range(6):
        (other,) = cluster.running - {"sweep.0"}
        cluster.finish(other)

    assert cluster.running == {"sweep.0"}
    assert len(cluster.noticed("finished")) == 6


@pytest.mark.parametrize(
    ("exit_codes", "state"),
    [
        ((0, 1, 0), "running"),
        ((1, 0, 0), "running"),
        ((0, 0, 1), "running"),
        ((0, 0, 0), "cancelled"),
    ],
)
def test_an_array_has_failed_when_all_its_jobs_have_ended_and_one_has_failed(exit_codes, state):
    cluster = Cluster(node("a"))
    cluster.submit(job("sweep", array=3), job("alert", after_failure="sweep"))

    for index, exit_code in enumerate(exit_codes):
        assert cluster.state_of("alert") == "pending"
        cluster.finish(f"sweep.{index}", exit_code)

    assert cluster.state_of("alert") == state
