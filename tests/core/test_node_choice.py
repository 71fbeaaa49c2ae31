"""Jobs that name their nodes, or take them whole."""

import pytest

from harness.core import Cluster, job, node
from tidelane.model.errors import Refused
from tidelane.model.specs.parsing import parse_spec
from tidelane.policy.whole_nodes import with_whole_nodes


def exclusive(cluster, name, **fields):
    spec = parse_spec(job(name, exclusive=True, **fields))
    return with_whole_nodes(cluster.state, spec)[0].written()


def test_preemption_keeps_to_the_named_nodes():
    cluster = Cluster(node("a", gpus=1), node("ab", gpus=1))
    cluster.run(job("dear", node_list="ab", priority=3), job("cheap"))

    cluster.run(job("urgent", exclude_nodes="a", priority=5))

    assert cluster.evicted == ["dear"]


def test_a_job_says_that_its_named_node_is_not_there():
    cluster = Cluster(node("a"))

    cluster.submit(job("train", node_list=["x", "y"]))

    assert cluster.reason("train") == "no node has a name among x,y"


def test_an_exclusive_job_takes_the_smallest_nodes_of_which_there_are_enough():
    cluster = Cluster(node("small", gpus=2), node("a"), node("b"))

    cluster.run(exclusive(cluster, "one"), exclusive(cluster, "two", nodes=2))

    assert cluster.gpus("one") == {"small": [0, 1]}
    assert cluster.gpus("two") == {"a": [*range(8)], "b": [*range(8)]}
    with pytest.raises(Refused, match="no known node could hold it"):
        exclusive(cluster, "huge", gpus=16)


def test_it_does_not_spill_onto_a_larger_node_that_it_would_have_to_share():
    cluster = Cluster(node("small", gpus=2), node("large"))

    cluster.submit(exclusive(cluster, "first"), exclusive(cluster, "second"))

    assert cluster.running == {"first"}


def test_it_preempts_even_a_job_that_books_nothing():
    cluster = Cluster(node("a"))
    cluster.run(job("note", gpus=0))

    cluster.run(exclusive(cluster, "whole", priority=5))

    assert (cluster.evicted, cluster.running) == (["note"], {"whole"})
