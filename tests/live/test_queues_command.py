import json
import re


def test_queues_shows_cpu_memory_and_named_resources_apart_from_gpus(box):
    box.client.apply(
        [{"type": "node", "name": box.client.nodes()[0].name, "resources": {"qpu": 2}}]
    )
    quotas = {"guarantee": {"memory": "2GiB"}, "limit": {"gpu": 2, "cpu": 1.5, "qpu": 1}}
    box.client.apply([{"type": "queue", "name": "lab", **quotas}])
    box.sleeper("hog", queue="lab", gpu=1, cpu=1, memory="512MiB", resources={"qpu": 1})

    gpus, others = box.cli("queues").stdout.split("\n\n")

    assert ["lab", "-", "1", "0", "2", "1", "0"] in [line.split() for line in gpus.splitlines()]
    assert sorted(line.split() for line in others.splitlines()[1:]) == [
        ["lab", "cpu", "1", "0", "1.5"],
        ["lab", "memory", "0.5GiB", "2GiB", "-"],
        ["lab", "qpu", "1", "0", "1"],
    ]


def test_a_job_that_waits_for_another_is_counted_at_once(box):
    box.sleeper("first")

    box.submit("second", "true", after=["first"])

    queues = json.loads(box.http(f"{box.access['url']}/api/v1/queues")[1])
    assert [(q["waiting"], q["pending"]) for q in queues if q["name"] == "default"] == [(0, 1)]
    assert re.search(r"^default .* 1$", box.cli("queues").stdout, re.MULTILINE)
