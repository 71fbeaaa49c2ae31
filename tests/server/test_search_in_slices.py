"""A search lets the scheduler in between its slices, so what it has listed may have ended."""

import pytest

from harness.core import Cluster, job, node
from tidelane.server.search import kinds_of


@pytest.mark.parametrize("was_stopping", [False, True])
def test_a_job_that_ends_during_a_search_is_not_pending(was_stopping):
    cluster = Cluster(node("a"))
    cluster.run(job("train"))
    if was_stopping:
        cluster.ignoring.add("train")
        cluster.cancel("train")
    *_, workloads = kinds_of(cluster.state, [])

    cluster.ignoring.clear()
    cluster.finish("train")

    [listed] = workloads.items
    assert workloads.hit(listed).state in ("stopping", "succeeded", "cancelled")
