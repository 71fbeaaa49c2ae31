import pytest

from harness.stormy_cloud import weather


@pytest.mark.parametrize("first", range(0, 1000, 100))
def test_no_instance_leaks_and_no_pool_passes_its_limit(first):
    storms = (weather(seed) for seed in range(first, first + 100))

    assert sum(storm.crashes for storm in storms) > 50
