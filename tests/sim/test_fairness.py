"""Faults that other schedulers have had, each in several shapes."""

from collections import Counter

import pytest

from harness.sim import Run, job, nodes, service, settings

HOUR_S = 3600


def queue(name, **fields):
    return {"type": "queue", "name": name, **fields}


def at(time):
    return {"submit": time}


def gpus_at_the_end(run, name):
    last = [event for event in run.events if event["workload"] == name and event.get("gpus")][-1]
    return sum(map(len, last["gpus"].values()))


@pytest.mark.parametrize("small_gpu", ["L4:1", 1])
def test_a_guarantee_of_one_model_starts_no_fight_over_another(tmp_path, small_gpu):
    run = Run(
        tmp_path,
        nodes("h"),
        nodes("l", gpu="L4:8"),
        queue("lab", limit=2),
        queue("a", parent="lab", guarantee={"H100": 2}),
        queue("b", parent="lab"),
        job("big", "1h", gpu="H100:2", queue="b", priority=1),
        job("small", "1h", gpu=small_gpu, queue="a", simulate=at("5m")),
    )

    assert run.story("big").count("evicted") == (0 if small_gpu == "L4:1" else 1)
    assert run.story("small") == ["submitted", "started", "finished"]


@pytest.mark.parametrize(
    ("count", "durations", "limit", "weight", "goodput"),
    [
        (4, ["127m"], {}, 1, 0.9),
        (6, ["50m"], {}, 1, 0.9),
        (4, ["127m"], {"max_duration": "3h"}, 1, 0.9),
        (4, ["127m"], {}, 3, 0.9),
        (4, ["100m", "115m", "130m"], {}, 1, 0.85),
    ],
)
def test_a_wide_and_a_narrow_team_take_turns(tmp_path, count, durations, limit, weight, goodput):
    sweeps = [
        job(f"sweep{n}", durations[n % len(durations)], queue="narrow", array=8, **limit)
        for n in range(300)
    ]
    gangs = job("gang", "2h", 8, at("10m"), queue="wide", nodes=count, array=40, **limit)
    teams = queue("narrow"), queue("wide", weight=weight)

    result = Run(tmp_path, nodes(count=count), *teams, *sweeps, gangs, settings(until="2d")).result

    assert result.goodput > goodput
    assert result.gang_share == pytest.approx(weight / (weight + 1), abs=0.1)


@pytest.mark.parametrize(("first", "second"), [(24, 24), (8, 40), (32, 16)])
def test_elastic_gangs_each_get_their_queues_guarantee(tmp_path, first, second):
    run = Run(
        tmp_path,
        nodes(count=6),
        queue("a", guarantee=first),
        queue("b", guarantee={"H100": second}),
        job("ja", "200h", 8, queue="a", nodes="1..6"),
        job("jb", "200h", 8, at("10m"), queue="b", nodes="1..6"),
        settings(until="2h"),
    )

    assert (gpus_at_the_end(run, "ja"), gpus_at_the_end(run, "jb")) == (first, second)
    assert "evicted" not in run.story("ja")


@pytest.mark.parametrize("second_queue", ["a", "b"])
@pytest.mark.parametrize("limit", [10, {"cpu": 40}])
def test_an_elastic_gang_shrinks_for_an_equal_under_their_limit(tmp_path, limit, second_queue):
    run = Run(
        tmp_path,
        nodes(gpus=1, count=20),
        *(queue("lab", limit=limit), queue("a", parent="lab"), queue("b", parent="lab")),
        job("j1", "20h", queue="a", nodes="5..10", cpu=4),
        job("j2", "20h", 1, at("10m"), queue=second_queue, nodes="5..10", cpu=4),
        settings(until="1h"),
    )

    assert run.times("j2", "started") == [pytest.approx(660, abs=1)]
    assert gpus_at_the_end(run, "j1") == 5
    assert "evicted" not in run.story("j1")


@pytest.mark.parametrize("offload", ["none", "vllm"])
@pytest.mark.parametrize(("gpus", "limit"), [(8, {}), (16, {"limit": 8})])
def test_a_service_gets_its_minimum_from_anothers_extras(tmp_path, gpus, limit, offload):
    run = Run(
        tmp_path,
        nodes(gpus=gpus),
        queue("default", **limit),
        service(tmp_path, "early", [(0, 8), (9000, 8)], replicas="1..8", offload=offload),
        service(tmp_path, "late", [(0, 2), (9000, 2)], at("1h"), replicas=2),
        settings(until="2h"),
    )

    last = {event["workload"]: event["event"] for event in run.events}
    assert Counter(name.split("/")[0] for name in last if last[name] == "ready") == {
        "early": 6,
        "late": 2,
    }


@pytest.mark.parametrize("cpu_nodes", [2, 0])
@pytest.mark.parametrize("prep_queue", ["default", "other"])
@pytest.mark.parametrize("cores", [16, 2])
def test_jobs_without_gpus_idle_gpus_for_at_most_one_jobs_length(
    tmp_path, cores, prep_queue, cpu_nodes
):
    hosts = [{"type": "node", "name": f"cpu{n}", "cpu": 64} for n in range(cpu_nodes)]
    preps = [
        job(f"prep{n}", f"{90 + n % 4 * 10}m", 0, cpu=cores, queue=prep_queue, array=16 // cores)
        for n in range(100)
    ]
    train = job("train", "9h", 1, at("10m"), cpu=6, array=16)

    run = Run(tmp_path, nodes(count=2, cpu=64), *hosts, queue("other"), *preps, train,
              settings(until="5h"))  # fmt: skip

    starts = [run.times(f"train.{n}", "started") for n in range(16)]
    assert all(times and times[0] <= 2.1 * HOUR_S for times in starts)
    assert any(e["event"] == "started" and e["time_s"] > 3 * HOUR_S for e in run.events)


@pytest.mark.parametrize(
    ("card_mib", "slice_mib"), [(23_034, 1000), (81_559, 1100), (24_576, 8192)]
)
def test_as_many_slices_run_as_the_memory_holds(tmp_path, card_mib, slice_mib):
    slices = job("slice", "20h", 0, gpu_memory=f"{slice_mib}MiB", array=card_mib // slice_mib + 1)

    run = Run(tmp_path, nodes(gpus=1, gpu_memory=f"{card_mib}MiB"), slices, settings(until="1h"))

    assert sum(event["event"] == "started" for event in run.events) == card_mib // slice_mib


@pytest.mark.parametrize("affinities", ["0-23 0,0-23 0,24-47 1,24-47 1", "0-7,0-7,8-15,8-15"])
def test_a_pair_stays_on_one_socket_where_only_the_affinity_tells(tmp_path, affinities):
    rows = [
        f"GPU{a}\t" + "\t".join("X" if a == b else "SYS" for b in range(4)) + f"\t{affinity}\n"
        for a, affinity in enumerate(affinities.split(","))
    ]
    (tmp_path / "topo.txt").write_text("\tGPU0\tGPU1\tGPU2\tGPU3\tCPU Affinity\n" + "".join(rows))

    run = Run(tmp_path, nodes(gpus=4, topology="topo.txt"), job("one", "1h"), job("two", "1h", 2))

    assert next(e["gpus"] for e in run.events if e["workload"] == "two" and e.get("gpus")) == {
        "a": [2, 3]
    }


@pytest.mark.parametrize("guarantee", [16, {"H100": 12}])
def test_a_gang_that_guarantees_crowd_out_keeps_nobody_waiting(tmp_path, guarantee):
    teams = (queue(name, guarantee=guarantee) for name in ("narrow", "wide"))
    sweeps = (job(f"s{n}", f"{40 + n * 37 % 200}m", queue="narrow", array=2) for n in range(300))
    gangs = job("gang", "2h", 8, at("10m"), queue="wide", nodes=3, array=10)

    run = Run(tmp_path, nodes(count=4), *teams, *sweeps, gangs, settings(until="1d"))

    assert run.result.goodput > 0.95
