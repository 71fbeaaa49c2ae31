import pytest

from tidelane.accounting.rightsizing import advise
from tidelane.accounting.use import Use
from tidelane.model.reports import Load
from tidelane.model.shape import shape_of
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import GIB, MINUTE

BUSY = {"gpu_milli": 950, "gpu_memory_mib": 70 * GIB, "cpu_milli": 7000, "memory_mib": 50 * GIB}


def advice_for(request, *phases):
    """Each phase is a count of minutes, and how its use differs from that of a well-sized job."""
    spec = parse_spec({"type": "job", "name": "a", "gpu": 1, "cpu": 8, "memory": "64G", **request})
    use = Use(
        "id", "a", "ada", "default", shape_of(spec), spec.type == "service", 80 * GIB, 4_000_000
    )
    use.cpu_price, use.memory_price = 50_000, 10_000
    loads = [Load("", **BUSY | facts) for minutes, facts in phases for _ in range(minutes)]
    for minute, load in enumerate(loads, 1000):
        use.add(load, minute * MINUTE, MINUTE)
    return advise(use, 10 * MINUTE)


@pytest.mark.parametrize(
    ("asked", "measured", "expected"),
    [
        ({}, {}, []),
        ({}, {"cpu_milli": 1500}, [("cpu: 2", "6 cores")]),
        ({}, {"memory_mib": 8 * GIB}, [("memory: 10GiB", "54GiB of memory")]),
        (
            {},
            {"memory_mib": 63 * GIB},
            [("memory: 79GiB", "none; it may be killed for want of memory")],
        ),
        (
            {},
            {"gpu_memory_mib": 20 * GIB},
            [("gpu_memory: 25GiB", "55GiB of each card for a warm replica")],
        ),
        ({"gpu_memory": "28GiB"}, {"gpu_memory_mib": 20 * GIB}, []),
        ({"preemption": "evict"}, {"gpu_memory_mib": 20 * GIB}, []),
        ({}, {"gpu_milli": 150, "gpu_memory_mib": GIB}, [("gpu: 0.25", "0.75 GPUs, 3.00 an hour")]),
        ({}, {"gpu_milli": 150}, []),
        (
            {"gpu": 8},
            {"gpu_milli": 100, "gpu_memory_mib": GIB},
            [("gpu: 1", "7 GPUs, 28.00 an hour")],
        ),
        ({"type": "service"}, {"gpu_milli": 0}, []),
    ],
)
def test_advice_follows_from_measured_use(asked, measured, expected):
    assert [(a.recommended, a.saving) for a in advice_for(asked, (60, measured))] == expected


def test_one_peak_of_memory_counts_and_one_of_cpu_does_not():
    quiet = {"cpu_milli": 1000, "memory_mib": GIB}

    [advice] = advice_for({}, (1, {}), (59, quiet))

    assert advice.evidence == "CPU use was at most 1 cores in 95% of samples; measured for 59m"


def test_gpus_that_stopped_working_are_flagged_as_idle():
    [advice] = advice_for({"gpu": 4}, (60, {}), (30, {"gpu_milli": 0}))

    assert (advice.finding, advice.saving_gpus, advice.saving_per_hour) == ("idle", 4, 16)
    assert "idle for the last 30m" in advice.evidence


def test_nothing_is_said_of_a_job_that_is_warming_up():
    assert advice_for({}, (5, {"gpu_milli": 0, "cpu_milli": 0})) == []


def test_spare_cores_and_memory_are_worth_their_prices():
    advice = advice_for({}, (20, {"cpu_milli": 1500, "memory_mib": 8 * GIB}))

    assert {a.finding: a.saving_per_hour for a in advice} == {"cpu": 0.3, "memory": 0.54}
