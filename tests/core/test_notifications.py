"""Which messages the core queues. tests/live/test_notifications.py sends them."""

from harness.core import Cluster, job, node
from tidelane.core.lifecycle import notifications
from tidelane.model.records import Notification

EVERYTHING = ["started", "succeeded", "failed", "cancelled", "evicted"]


def queued(cluster):
    return [(each.name, each.event) for each in cluster.state.table(Notification).values()]


def test_a_job_tells_of_what_it_asked_for_and_a_retry_is_no_failure():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("train", retries=1, notify={"when": ["evicted", "failed"]}))
    cluster.run(job("urgent", priority=5))
    cluster.finish("urgent")
    cluster.finish("train", exit_code=3)
    assert queued(cluster) == [("train", "evicted")]

    cluster.wait("1m")
    cluster.finish("train", exit_code=3)

    assert queued(cluster) == [("train", "evicted"), ("train", "failed")]


def test_an_array_tells_once_unless_each_job_is_to():
    cluster = Cluster(node("a"))
    cluster.submit(job("whole", array=2, notify={"when": EVERYTHING}))
    cluster.submit(job("each", array=2, notify={"each_job": True}))

    cluster.finish("whole.0", exit_code=1)
    for name in ("whole.1", "each.0", "each.1"):
        cluster.finish(name)

    assert queued(cluster) == [
        ("whole", "failed"),
        ("each.0", "succeeded"),
        ("each.1", "succeeded"),
    ]
    assert next(iter(cluster.state.table(Notification).values())).reason == "1 failed, 1 succeeded"


def test_one_owners_flood_is_cut_off_and_leaves_room_for_others(monkeypatch):
    monkeypatch.setattr(notifications, "MAX_WAITING_PER_OWNER", 2)
    cluster, notify = Cluster(node("a")), {"when": "started", "each_job": True}

    cluster.submit(job("flood", array=3, notify=notify))
    cluster.submit(job("one", notify=notify), owner="bob")

    assert [name for name, _ in queued(cluster)] == ["flood.0", "flood.1", "one"]
    assert cluster.noticed("undelivered") == ["flood.2"]
