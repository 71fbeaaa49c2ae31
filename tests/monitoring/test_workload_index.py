from harness.core import Cluster, job, node
from tidelane.model import events
from tidelane.model.reports import Load
from tidelane.model.units import MILLISECOND
from tidelane.server.monitoring.workload_index import WorkloadIndex


class Counted(Cluster):
    workload_index = None

    def step(self, *sent):
        decision = super().step(*sent)
        self.workload_index = self.workload_index or WorkloadIndex(self.state, [])
        self.workload_index.note(decision.changes)
        for event in sent:
            if isinstance(event, events.Measured):
                self.workload_index.note_heartbeat(event)
        return decision

    @property
    def counts(self):
        list(self.workload_index.catch_up())
        return {state: len(ids) for state, ids in self.workload_index.by_state.items() if ids}


def test_the_counts_follow_jobs_from_waiting_to_their_end():
    cluster = Counted(node("a", gpus=1))
    cluster.submit(job("first"), job("second"), job("third"))
    assert cluster.counts == {"running": 1, "pending": 2}

    cluster.finish("first")
    cluster.cancel("third")
    cluster.wait("5m")

    assert cluster.counts == {"running": 1}
    assert [workload.name for workload in cluster.workload_index.ended] == ["first", "third"]


def test_a_silent_node_makes_its_jobs_lost_until_it_is_back():
    cluster = Counted(node("a", gpus=1))
    cluster.run(job("train"))
    assert cluster.counts == {"running": 1}

    cluster.send(events.NodeSilent("a"))
    assert cluster.counts == {"lost": 1}

    cluster.send(node("a", gpus=1))
    assert cluster.counts == {"running": 1}


def test_a_job_counts_as_paused_while_requests_keep_it_stopped_for_most_of_the_time():
    cluster = Counted(node("a", gpus=1))
    cluster.run(job("train"))
    member, seen = cluster.allocations("train")[0].id, []

    for pauses, paused_ms, now in ((0, 0, False), (5, 900, False), (6, 930, True), (6, 1930, True)):
        load = Load(member, now, pauses, paused_ms * MILLISECOND)
        cluster.send(events.Measured("a", (load,)))
        seen += cluster.counts
        assert cluster.counts == {cluster.state_of("train"): 1}

    assert seen == ["running", "paused", "running", "paused"]
