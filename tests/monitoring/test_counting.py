from harness.core import Cluster, job, node
from tidelane.server.monitoring.counters import Counters
from tidelane.server.monitoring.families import MAX_VALUES, OTHER, Families
from tidelane.store.history import Period


def test_lost_work_is_paid_off_from_later_training_so_the_counter_never_falls():
    state, counters, kept = Cluster().state, Counters(), []

    for training, lost in ((10, 0), (10, 15), (10, 0)):
        counters.close(state, Period(seconds=10, training=training, lost=lost), busy_s=0)
        kept.append(counters.kept_training_s)

    assert kept == [10, 10, 15]


def test_an_eviction_is_a_hand_over_with_its_lost_work():
    cluster, counters = Cluster(node("a", gpus=2)), Counters()
    cluster.run(job("low", gpus=2))
    cluster.wait("10m")
    cluster.submit(job("high", gpus=2, priority=1))

    for event in cluster.timeline:
        counters.count(cluster.state, event)

    [told] = counters.latest.values()
    assert (told.name, told.rung, told.lost_gpu_seconds) == ("low", "evict", 1200)


def test_a_wait_runs_from_submission_to_the_first_start():
    cluster, counters = Cluster(node("a", gpus=1)), Counters()
    cluster.submit(job("first"), job("second"))
    cluster.wait("20s")
    cluster.finish("first")

    for event in cluster.timeline:
        counters.count(cluster.state, event)

    assert (sum(counters.waits["default"].counts), counters.waits["default"].sum) == (2, 20)


def test_names_past_the_bound_share_one_series_and_earlier_names_keep_theirs():
    families = Families()
    names = [(f"q{number}",) for number in range(MAX_VALUES + 50)]

    def series(make, samples):
        return {s.labels["queue"]: s.value for s in make("x", "", ["queue"], samples).samples}

    first = series(families.gauge, [(name, 1) for name in names])
    later = series(families.worst, [(name, n) for n, name in enumerate(reversed(names))])

    assert (len(first), first[OTHER]) == (MAX_VALUES + 1, 50)
    assert (later.keys(), later[OTHER]) == (first.keys(), 49)
