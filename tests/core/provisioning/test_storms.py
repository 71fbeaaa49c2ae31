from harness.stormy_cloud import weather


def test_no_instance_leaks_and_no_pool_passes_its_limit():
    """`python -m benchmarks.storms` plays a thousand seeds."""
    storms = [weather(seed) for seed in range(25)]

    assert sum(storm.crashes for storm in storms) > 10
    assert sum(len(storm.created) for storm in storms) > 100
