import random

import pytest
from msgspec.structs import replace

from harness.core import Cluster, job, node, service
from tidelane.core.scheduling.staging import MAX_PLACED_IN_CYCLE
from tidelane.model.data import CopiesObserved, CopyStage, CopyStatus
from tidelane.model.errors import Refused
from tidelane.model.events import NodeGone, NodeSilent, Undeclare
from tidelane.model.forecasts import Forecast, Window
from tidelane.model.units import HOUR


def dataset(name="c4", sources=None, size="100GiB", **fields):
    sources = sources or f"s3://corpus/{name}"
    return {"type": "dataset", "name": name, "sources": sources, "size": size, **fields}


def at(site, name, cache="1TiB", **fields):
    return node(name, labels={"site": site}, cache=cache, **fields)


def lab(count=1, *datasets, **fields):
    cluster = Cluster(*(at("lab", f"n{i}", **fields) for i in range(count)))
    cluster.submit(*datasets or [dataset()])
    return cluster


def copies(cluster, stage=None):
    found = cluster.state.data.copies.values()
    return sorted((c.node, c.dataset) for c in found if stage in (None, c.stage))


def answer(cluster, stage=CopyStage.READY, **facts):
    fetching = [c for c in cluster.state.data.copies.values() if c.stage is CopyStage.FETCHING]
    assert fetching
    cluster.send(
        *(CopiesObserved(c.node, (CopyStatus(c.key, stage, c.attempt, **facts),)) for c in fetching)
    )


def test_gpus_are_taken_only_once_the_data_is_there():
    cluster = lab(3)
    cluster.submit(job("train", 8, data="c4"))
    [(chosen, _)] = copies(cluster, "fetching")
    answer(cluster, CopyStage.FETCHING, done_mib=25 * 1024)
    cluster.wait("1s")
    assert not cluster.state.allocations
    assert f"c4 is being fetched to {chosen} (25%)" in cluster.why("train").reason
    cluster.restart()
    answer(cluster)
    assert list(cluster.gpus("train")) == [chosen]
    cluster.finish("train")
    cluster.run(job("again", 8, data="c4"))
    assert copies(cluster) == [(chosen, "c4")]


def test_other_work_has_the_gpus_meanwhile_and_then_the_job_has_its_turn():
    cluster = lab()
    cluster.submit(job("train", 8, data="c4"))
    cluster.wait("1h")
    cluster.run(job("a", 4), job("b", 4))
    answer(cluster)
    cluster.wait("11m")
    cluster.submit(job("c", 4))
    cluster.finish("a")
    cluster.finish("b")
    assert cluster.running == {"train"}


def test_nobody_is_preempted_until_the_data_is_there():
    cluster = lab()
    cluster.run(job("low", 8))
    cluster.submit(job("high", 8, data="c4", priority=5))
    assert cluster.running == {"low"}
    answer(cluster)
    assert cluster.running == {"high"}


def test_a_job_fetches_to_a_free_node_and_spares_the_work_where_its_data_is():
    cluster = lab(2)
    cluster.submit(job("low", 8, data="c4"))
    answer(cluster)
    cluster.submit(job("high", 8, data="c4", priority=5))
    answer(cluster)
    assert cluster.running == {"low", "high"}
    assert not cluster.evicted


def test_work_prefers_the_site_of_its_data():
    cluster = Cluster(at("lab", "a"), at("east", "b"), at("west", "c"))
    near = {"location": "s3://corpus/c4", "site": "east", "price": 0.09}
    cluster.submit(dataset(sources=[near, {"location": "/data/c4", "site": "west"}]))
    cluster.run(job("first", 8, data="c4"))
    assert list(cluster.gpus("first")) == ["c"]
    cluster.submit(job("second", 8, data="c4"))
    assert copies(cluster) == [("b", "c4")]


@pytest.mark.parametrize(
    "fields", [{"sites": "east"}, {"sources": [{"location": "/data/c4", "site": "east"}]}]
)
def test_data_binds_work_to_its_sites(fields):
    cluster = lab(1, dataset(**fields))
    cluster.submit(job("train", data="c4"))
    assert "no node has a site at which its data may be used (east)" in cluster.reason("train")
    assert not copies(cluster)
    with pytest.raises(Refused, match="c4 only at east"):
        cluster.submit(job("elsewhere", data="c4", selector={"site": "lab"}))


def test_names_are_checked_and_a_dataset_in_use_stays():
    cluster = lab()
    with pytest.raises(Refused, match='no dataset "c5"'):
        cluster.submit(job("train", data="c5"))
    cluster.submit(job("train", data="c4"))
    with pytest.raises(Refused, match="read by 1 workload"):
        cluster.send(Undeclare("dataset", "c4"))


def test_an_array_fetches_to_a_few_nodes_at_a_time():
    cluster = lab(20)
    cluster.submit(job("sweep", 8, data="c4", array=20))
    for expected in (8, 8, 4):
        assert len(copies(cluster, "fetching")) == expected
        answer(cluster)
    assert len(cluster.running) == 20


def test_a_job_whose_node_is_taken_does_not_fetch_to_one_node_after_another():
    cluster = lab(6)
    cluster.submit(job("train", 8, data="c4"))
    for name in ("a", "b", "c"):
        [(chosen, _)] = copies(cluster)
        cluster.submit(job(name, 8, node_list=chosen))
    assert len(copies(cluster)) == 1


def test_jobs_with_different_data_fetch_to_different_nodes():
    cluster = lab(2, dataset("x"), dataset("y"))
    cluster.submit(job("a", 8, data="x"), job("b", 8, data="y"))
    answer(cluster)
    assert cluster.running == {"a", "b"}


def test_a_gang_in_a_full_cluster_fetches_ahead_and_is_not_starved():
    cluster = lab(2)
    cluster.run(job("a", 8), job("b", 8))
    cluster.submit(job("gang", 8, nodes=2, data="c4"))
    answer(cluster)
    cluster.wait("11m")
    cluster.submit(job("c", 8))
    cluster.finish("a")
    cluster.finish("b")
    assert cluster.running == {"gang"}


def test_an_elastic_job_fetches_to_the_nodes_that_it_grows_into():
    cluster = lab(2)
    cluster.submit(job("train", 8, nodes="1..2", data="c4"))
    answer(cluster)
    answer(cluster)
    assert len(cluster.gpus("train")) == 2


def test_a_full_cache_evicts_the_least_recently_used_and_nothing_in_use():
    cluster = lab(1, *map(dataset, "wxyz"), cache="300GiB")
    for name in "wxy":
        cluster.submit(job(name, data=name))
        answer(cluster)
    cluster.submit(job("z", data="z"))
    assert "caches full" in cluster.reason("z")
    cluster.cancel("z")
    for name in "yx":
        cluster.wait("5m")
        cluster.finish(name)
    cluster.submit(job("z2", data="z"))
    assert [name for _, name in copies(cluster)] == ["w", "x", "z"]


def test_younger_jobs_cannot_keep_a_cache_full_for_ever():
    cluster = lab(1, dataset("x"), dataset("y"), cache="100GiB")
    cluster.submit(job("x1", data="x"))
    answer(cluster)
    cluster.submit(job("old", data="y"))
    cluster.wait("11m")
    cluster.submit(job("x2", data="x"))
    cluster.run(job("plain"))
    cluster.wait("5m")
    cluster.finish("x1")
    answer(cluster)
    assert cluster.running == {"old", "plain"}


def test_data_that_fits_no_cache_says_so():
    cluster = lab(cache="50GiB")
    cluster.submit(job("train", data="c4"))
    assert "needs 100GiB of a node's cache, and the largest has 50GiB" in cluster.reason("train")


def test_a_failing_source_is_one_reason_and_is_tried_ever_more_slowly():
    cluster = lab(10)
    cluster.submit(job("train", data="c4"))
    attempts = 0
    for _ in range(60):
        if copies(cluster, "fetching"):
            answer(cluster, CopyStage.FAILED, fault="the bucket is unreachable")
            attempts += 1
        cluster.wait("30s")
        assert cluster.reason("train").endswith(": the bucket is unreachable")
    assert 6 <= attempts <= 12
    cluster.run(job("other", 8))
    cluster.wait("5m")
    answer(cluster)
    assert "train" in cluster.running
    assert len(copies(cluster)) == 1


def test_the_next_source_is_used_when_the_nearest_fails():
    cluster = lab(1, dataset(sources=[{"location": "s3://near", "site": "lab"}, "hf://far/c4"]))
    cluster.submit(job("train", data="c4"))
    answer(cluster, CopyStage.FAILED, fault="no such bucket")
    answer(cluster)
    [copy] = cluster.state.data.copies.values()
    assert cluster.state.data.datasets["c4"].by_key[copy.key].kind == "hf"
    assert cluster.running == {"train"}


def test_a_fetch_ends_with_its_job_or_its_node():
    cluster = lab()
    cluster.submit(job("a", data="c4"))
    cluster.cancel("a")
    assert not copies(cluster)
    cluster.submit(job("b", data="c4"))
    cluster.send(NodeGone("n0", "it died"))
    assert not copies(cluster)


def test_a_new_version_is_fetched_and_the_old_one_stays_while_it_is_read():
    cluster = lab()
    cluster.submit(job("old", data="c4"))
    answer(cluster)
    cluster.submit(dataset(version=2), job("new", data="c4"))
    assert len(copies(cluster)) == 2
    assert cluster.running == {"old"}
    cluster.finish("old")
    answer(cluster)
    assert len(copies(cluster)) == 1


def test_weights_are_fetched_ahead_of_the_forecast_while_jobs_keep_the_gpus():
    cluster = lab(4)
    cluster.submit(service("chat", 8, replicas="1..4", concurrency=1, data="c4"))
    answer(cluster)
    cluster.run(*(job(name, 8) for name in "abc"))
    rise = Window(cluster.now + 2 * HOUR, cluster.now + 3 * HOUR, 3)
    cluster.send(Forecast(cluster.workload("chat").id, ceilings=(rise,)))
    cluster.wait("1h")
    assert len(copies(cluster)) == 1
    cluster.wait("30m")
    answer(cluster)
    assert len(copies(cluster)) == 3
    assert cluster.running == {"chat", "a", "b", "c"}
    cluster.demand("chat", 3)
    assert len(cluster.gpus("chat")) == 3


def test_old_replicas_serve_while_a_new_revision_fetches_its_weights():
    cluster = lab(1, dataset("v1"), dataset("v2"))
    cluster.submit(service("chat", 8, data="v1"))
    answer(cluster)
    cluster.submit(service("chat", 8, data="v2"))
    cluster.wait("1h")
    assert [replica.version for replica in cluster.allocations("chat")] == [0]
    assert "v2 is being fetched" in cluster.why("chat").reason
    answer(cluster)
    cluster.wait("1m")
    assert [replica.version for replica in cluster.allocations("chat")] == [1]


@pytest.mark.parametrize("seed", range(1))
def test_random_jobs_all_run_with_their_data_and_caches_keep_their_bounds(seed):
    rng, names = random.Random(seed), "uvwxyz"
    cluster = Cluster(*(at(f"s{i % 2}", f"n{i}", cache="250GiB") for i in range(4)))
    cluster.submit(*(dataset(n, size=f"{rng.choice([50, 100, 125])}GiB") for n in names))
    for turn in range(400):
        if turn < 30:
            shape = {"nodes": rng.choice([1, 1, 2, 3]), "priority": rng.choice([0, 0, 1])}
            data = rng.sample(names, rng.randint(0, 2))
            cluster.submit(job(f"j{turn}", rng.choice([1, 4, 8]), data=data, **shape))
        if copies(cluster, "fetching") and rng.random() < 0.5:
            answer(cluster, rng.choice([CopyStage.READY] * 4 + [CopyStage.FAILED]), fault="cut")
        if cluster.running and rng.random() < 0.4:
            cluster.finish(rng.choice(sorted(cluster.running)))
        if rng.random() < 0.05:
            cluster.restart()
        cluster.wait("2m")
        state = cluster.state
        for name, info in state.node_infos.items():
            assert sum(copy.size_mib for copy in state.data.on_node(name)) <= 250 * 1024
            for allocation in info.allocations.values():
                assert not state.data.lacking(state.workloads[allocation.workload].spec.data, info)
        if turn > 30 and not (state.pending or state.allocations):
            return
    raise AssertionError([cluster.why(job.name) for job in cluster.state.workloads.values()])


def test_a_job_does_not_wait_for_a_fetch_on_a_node_that_has_gone_silent():
    cluster = lab(2)
    cluster.submit(job("train", data="c4"))
    [(first, _)] = copies(cluster)
    cluster.send(NodeSilent(first))
    answer(cluster)
    assert list(cluster.gpus("train")) == list({"n0", "n1"} - {first})


def test_a_cache_that_is_made_smaller_gives_up_what_is_not_in_use():
    cluster = lab(1, dataset("x"), dataset("y"))
    cluster.submit(job("x", data="x"), job("y", data="y"))
    answer(cluster)
    cluster.finish("y")
    cluster.send(at("lab", "n0", cache="50GiB"))
    assert copies(cluster) == [("n0", "x")]


def test_an_agent_that_moves_no_data_gets_no_work_that_needs_it():
    old = at("lab", "old", cache="0MiB")
    cluster = Cluster(replace(old, hardware=replace(old.hardware, moves_no_data=True)))
    cluster.submit({"type": "node", "name": "old", "cache": "1TiB"}, dataset())
    cluster.submit(job("saves", checkpoints="s3://runs"), job("reads", data="c4"), job("plain"))
    assert (cluster.running, copies(cluster)) == ({"plain"}, [])
    assert "no node has an agent that can carry its checkpoints" in cluster.reason("saves")
    cluster.send(at("lab", "new"))
    assert list(cluster.gpus("saves")) == ["new"]


def test_a_job_whose_data_has_no_room_does_not_speak_for_one_with_other_data():
    cluster = lab(1, dataset("large", size="2TiB"), dataset("small"))
    cluster.submit(job("first", data="large"), job("second", data="small"))
    assert copies(cluster) == [("n0", "small")]


def test_more_kinds_of_jobs_than_a_cycle_plans_for_all_fetch_within_a_second():
    names = [f"d{n}" for n in range(2 * MAX_PLACED_IN_CYCLE + 1)]
    cluster = lab(len(names), *map(dataset, names))
    cluster.submit(*(job(name, 8, data=name) for name in names))
    cluster.wait("1s")
    answer(cluster)
    assert cluster.running == set(names)
