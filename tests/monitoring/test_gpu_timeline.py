import asyncio
import time

import pytest

from harness.core import job, node, service
from harness.journaled import Journaled
from tidelane.model.states import Stage
from tidelane.model.units import DAY, SECOND
from tidelane.server.monitoring import gpu_timeline
from tidelane.store.gpu_spans import spans_since


class Recorded(Journaled):
    """Each step takes a second."""

    def __init__(self, folder):
        super().__init__(f"sqlite:///{folder}/db", node("a", gpus=1))
        self.now = time.time_ns()
        self.recorder = gpu_timeline.GpuTimeline(self, self.journal.database)
        self.journal.projections.append(self.recorder.project)

    def step(self, *sent):
        self.now += SECOND
        return super().step(*sent)

    def spans(self):
        stored = spans_since(self.journal.database, ["a"], 0, 1000)["a"].spans[::-1]
        return stored + self.recorder.open_spans(self.state.node_infos["a"], self.now)


@pytest.fixture
def cluster(tmp_path):
    recorded = Recorded(tmp_path)
    yield recorded
    recorded.journal.database.dispose()


def test_a_gpu_goes_from_a_job_to_a_replica_and_back_without_a_hole(cluster):
    cluster.run(job("train", offload="torch"))
    cluster.run(service("chat"))
    cluster.cancel("chat")

    spans = cluster.spans()

    assert [(span.name, span.stage, span.preempted) for span in spans] == [
        ("train", Stage.STARTING, False),
        ("train", Stage.RUNNING, False),
        ("train", Stage.OFFLOADING, True),
        ("chat/0", Stage.STARTING, False),
        ("chat/0", Stage.RUNNING, False),
        ("chat/0", Stage.STOPPING, False),
        ("train", Stage.RESTORING, False),
        ("train", Stage.RUNNING, False),
    ]
    assert [span.end_ns for span in spans[:-1]] == [span.start_ns for span in spans[1:]]


def test_work_without_gpus_leaves_no_spans(cluster):
    cluster.run(job("script", gpus=0))
    cluster.finish("script")

    assert cluster.spans() == []


def test_spans_are_dropped_by_age_and_by_number(cluster, monkeypatch):
    monkeypatch.setattr(gpu_timeline, "DROPPED_AT_ONCE", 3)
    for number in range(10):
        cluster.run(job(f"job-{number}"))
        cluster.finish(f"job-{number}")

    monkeypatch.setattr(gpu_timeline, "MAX_SPANS", 4)
    asyncio.run(cluster.recorder.drop_old())
    assert [span.name for span in cluster.spans()] == ["job-8", "job-8", "job-9", "job-9"]

    monkeypatch.setattr(gpu_timeline, "KEPT_NS", -DAY)
    asyncio.run(cluster.recorder.drop_old())
    assert (cluster.spans(), cluster.recorder.last_ends_ns) == ([], {})
