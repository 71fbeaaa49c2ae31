import random

import pytest
from msgspec.structs import replace

from harness.core import Cluster, job, node, service
from tidelane.core.engine import Engine
from tidelane.core.queries import previous_version, rollout_view
from tidelane.model import events
from tidelane.model.reports import Demand, ReplicaTraffic
from tidelane.model.states import LEAVING, Phase, Stage
from tidelane.model.units import SECOND
from tidelane.store.codec import Batch, Decoder, encode


class Fleet(Cluster):
    """Replicas behave as their command says: `typo` exits, and `stuck` is never ready."""

    def __init__(self, *nodes):
        self.commands = {}
        super().__init__(*nodes)

    def _obey(self):
        for a in self.state.allocations.values():
            self.commands.setdefault(a.id, self.state.workloads[a.workload].spec.run)
        reports = []
        for report in super()._obey():
            a = self.state.allocations[report.statuses[0].allocation]
            if a.stage is Stage.STARTING and self.commands[a.id] == "typo":
                reports.append(self._status(a, Phase.EXITED, exit_code=127))
            elif a.stage is not Stage.STARTING or self.commands[a.id] != "stuck":
                reports.append(report)
        return reports

    def replicas(self, stage=Stage.RUNNING):
        return [a for a in self.allocations("chat") if a.stage is stage and not a.member]

    @property
    def serving(self):
        return sorted(self.commands[replica.id] for replica in self.replicas())

    def answer(self, command, answers, errors, unhealthy=False):
        replica = next(r for r in self.replicas() if self.commands[r.id] == command)
        traffic = ReplicaTraffic(replica.id, replica.version, answers, errors, unhealthy)
        self.send(events.DemandSeen("gateway", (Demand(replica.workload, 1, replicas=(traffic,)),)))

    def undo(self, revision):
        self.send(events.UndoRollout(self.workload("chat").id, revision - 1, "undone"))

    def restart(self, down_s=0):
        self.engine = Engine(Decoder(Batch)(encode(Batch(self.state.records()))).put)
        self.now += down_s * SECOND
        self.send()

    @property
    def rollout(self):
        return rollout_view(self.state, self.workload("chat"))


def updated(to, gpus=1, nodes=("a",), **fields):
    fleet = Fleet(*(node(name, gpus=gpus) for name in nodes))
    fields["nodes"] = len(nodes)
    fleet.run(service("chat", run="good", **fields))
    [fleet.applied] = fleet.submit(service("chat", run=to, **fields))
    return fleet


@pytest.mark.parametrize("nodes", ["a", "ab"])
@pytest.mark.parametrize(("bad", "within"), [("typo", "2s"), ("stuck", "901s")])
def test_a_bad_update_of_a_lone_replica_ends_with_the_old_one_serving(bad, within, nodes):
    fleet = updated(bad, nodes=nodes)
    assert fleet.serving == []
    fleet.restart()

    fleet.wait(within)

    assert fleet.serving == ["good"]
    assert fleet.rollout.state == "rolled_back"
    assert fleet.reason("chat").startswith("revision 2 was rolled back: ")
    fleet.wait("1d")
    assert (fleet.serving, fleet.noticed("rolled_back")) == (["good"], ["chat"])


def test_old_replicas_that_still_run_are_kept_by_a_rollback():
    fleet = updated("stuck", gpus=2, rollout={"progress_deadline": "1m"})
    [old] = fleet.replicas()

    fleet.wait("61s")

    assert fleet.allocations("chat") == [old]


def test_a_rise_in_errors_is_rolled_back_but_not_once_the_rollout_is_complete():
    fleet = updated("new")
    fleet.answer("new", 4, 4)
    assert fleet.serving == ["new"]
    fleet.answer("new", 1, 1)
    assert fleet.serving == ["good"]

    fleet.submit(service("chat", run="newer"))
    fleet.wait("6m")
    fleet.answer("newer", 50, 50)
    assert (fleet.serving, fleet.rollout.state) == (["newer"], "complete")


def test_errors_that_the_old_revision_had_too_are_no_rise_even_after_a_restart():
    fleet = Fleet(node("a", gpus=1))
    fleet.run(service("chat", run="good"))
    fleet.answer("good", 100, 30)
    fleet.submit(service("chat", run="new"))
    fleet.restart()

    fleet.answer("new", 100, 35)

    assert fleet.serving == ["new"]


def test_a_second_bad_update_goes_back_to_the_last_that_worked():
    fleet = updated("stuck")
    fleet.submit(service("chat", run="typo"))

    fleet.wait("2s")

    assert fleet.serving == ["good"]


def test_an_update_that_has_replaced_all_replicas_is_what_the_next_goes_back_to():
    fleet = updated("new")
    assert fleet.rollout.state == "watching"
    fleet.submit(service("chat", run="typo"))

    fleet.wait("2s")

    assert fleet.serving == ["new"]


def test_an_undo_that_fails_is_itself_rolled_back():
    fleet = updated("new")
    fleet.wait("6m")
    fleet.undo(1)

    fleet.answer("good", 5, 5)

    assert (fleet.serving, fleet.rollout.state) == (["new"], "complete")


def test_a_service_from_an_earlier_release_is_rolled_back_too():
    fleet = Fleet(node("a", gpus=1))
    fleet.run(service("chat", run="good"))
    fleet.state.put(replace(fleet.workload("chat"), ready_version=None))
    fleet.restart()
    fleet.submit(service("chat", run="typo"))

    fleet.wait("2s")

    assert fleet.serving == ["good"]


@pytest.mark.parametrize("seed", range(40))
def test_whatever_came_before_a_service_ends_on_a_revision_that_serves(seed):
    rng = random.Random(seed)
    fleet = Fleet(*(node(name, gpus=rng.randint(1, 3)) for name in "ab"))
    fixed = {
        "nodes": rng.randint(1, 2),
        "offload": rng.choice(["none", "vllm"]),
        "replicas": "1..3",
    }
    fleet.run(service("chat", run="good", **fixed))
    fleet.submit(job("train"))
    for _ in range(25):
        match rng.randrange(6):
            case 0 | 1:
                run = rng.choice(["good", "new", "typo", "stuck"])
                rollout = {"canary": rng.choice([[], ["20%", "60%"]])}
                fleet.submit(service("chat", run=run, rollout=rollout, **fixed))
            case 2:
                fleet.demand("chat", rng.randrange(25))
            case 3:
                fleet.restart()
            case 4 if version := previous_version(fleet.workload("chat")):
                fleet.undo(version + 1)
        fleet.wait(rng.choice(["1ms", "1s", "2m", "20m"]))

    fleet.wait("2h")

    assert set(fleet.serving) in ({"good"}, {"new"})
    assert fleet.workload("chat").rollout is None


def test_there_is_no_rollback_to_a_revision_that_never_worked():
    fleet = Fleet(node("a"))
    fleet.submit(service("chat", run="typo"))
    fleet.submit(service("chat", run="stuck"))

    fleet.wait("1h")

    assert fleet.workload("chat").spec.run == "stuck"


def test_a_file_that_was_rolled_back_is_skipped_until_it_is_asked_for_again():
    fleet = updated("typo")
    fleet.wait("2s")
    replicas = fleet.replicas()

    for _ in range(3):
        [applied] = fleet.submit(service("chat", run="typo"))
        assert (applied.action, fleet.replicas()) == ("skipped", replicas)
    assert "exited with code 127" in applied.warnings[0]

    assert fleet.submit(service("chat", run="typo"), rerun=True)[0].action == "updated"
    fleet.wait("2s")
    assert fleet.submit(service("chat", run="good"))[0].action == "unchanged"
    assert (fleet.rollout.state, fleet.reason("chat")) == ("complete", "")


def test_applying_the_same_file_again_and_again_does_not_put_off_the_deadline():
    fleet = updated("stuck")
    for _ in range(16):
        fleet.wait("1m")
        fleet.submit(service("chat", run="stuck"))
    assert fleet.serving == ["good"]


def test_reverting_an_update_under_way_keeps_the_old_replicas():
    fleet = updated("stuck", gpus=2)
    old = fleet.replicas()

    fleet.submit(service("chat", run="good"))

    assert fleet.allocations("chat") == old


def test_a_rollback_does_not_open_a_service_or_take_back_a_name():
    fleet = Fleet(node("a"))
    fleet.run(service("chat", run="good", auth=False, models=["old"], concurrency=2))
    fleet.submit(service("chat", run="typo", models=["new"], concurrency=64))

    fleet.wait("2s")

    spec = fleet.workload("chat").spec
    assert (spec.run, spec.concurrency, spec.auth, spec.models) == ("good", 2, True, ("new",))


@pytest.mark.parametrize("gpus", [4, 8])
def test_a_canary_takes_its_steps_in_turn(gpus):
    fleet = updated("new", gpus, replicas=4, rollout={"canary": ["10%", "50%"], "pause": "1m"})
    fleet.wait("1s")
    assert (fleet.serving.count("new"), fleet.rollout.weights) == (1, {1: 90, 2: 10})
    assert len(fleet.serving) == 4

    fleet.wait("1m")
    fleet.restart()
    assert (fleet.serving, fleet.rollout.weights) == (["good"] * 2 + ["new"] * 2, {1: 50, 2: 50})

    fleet.wait("1m")
    assert (fleet.serving, fleet.rollout.weights) == (["new"] * 4, {})
    fleet.wait("1m")
    assert fleet.rollout.state == "complete"


def test_a_canary_that_fails_never_costs_a_lone_replica_its_place():
    fleet = updated("new", gpus=2, rollout={"canary": "5%"})
    fleet.wait("1m")
    assert fleet.serving == ["good", "new"]

    fleet.answer("new", 10, 9)

    assert fleet.serving == ["good"]
    assert len(fleet.noticed("started")) == 2


def test_errors_that_the_old_revision_has_at_the_same_time_do_not_fail_a_canary():
    fleet, fields = Fleet(node("a", gpus=2)), {"rollout": {"canary": "50%"}}
    fleet.run(service("chat", run="good", **fields))
    fleet.answer("good", 200, 0)
    fleet.submit(service("chat", run="new", **fields))

    for _ in range(4):
        fleet.answer("good", 3, 3)
        fleet.answer("new", 3, 3)
    fleet.answer("good", 200, 0)
    fleet.answer("new", 20, 0)
    assert fleet.serving == ["good", "new"]

    fleet.answer("new", 10, 10)
    assert fleet.serving == ["good"]


def test_a_canary_does_not_pass_while_the_server_is_down():
    fleet = updated("new", gpus=2, rollout={"canary": "5%", "pause": "1m"})
    fleet.wait("1s")

    fleet.restart(down_s=120)

    assert fleet.serving == ["good", "new"]
    fleet.wait("61s")
    assert fleet.serving == ["new"]


def test_the_progress_deadline_does_not_pass_while_the_server_is_down():
    fleet = updated("stuck", gpus=2, rollout={"progress_deadline": "1m"})
    fleet.wait("1s")

    fleet.restart(down_s=120)

    assert fleet.rollout.state == "progressing"
    fleet.wait("61s")
    assert fleet.rollout.state == "rolled_back"


def test_a_canary_with_no_spare_gpu_is_left_out_with_a_warning():
    fleet = updated("new", rollout={"canary": "5%"})

    assert "there is no canary" in fleet.applied.warnings[0]
    assert (fleet.serving, fleet.rollout.weights) == (["new"], {})


def test_without_auto_rollback_a_failed_rollout_waits_for_undo():
    fleet = updated("typo", rollout={"auto_rollback": False})
    fleet.wait("1h")
    assert (fleet.serving, fleet.rollout.state) == ([], "failed")

    fleet.undo(1)

    assert fleet.serving == ["good"]


def test_without_auto_rollback_a_failed_canary_stays_failed_until_its_steps_are_removed():
    rollout = {"auto_rollback": False, "canary": "5%"}
    fleet = updated("new", gpus=2, rollout=rollout)
    fleet.answer("new", 10, 10)

    fleet.restart()
    fleet.wait("1h")

    assert (fleet.serving, fleet.rollout.state) == (["good", "new"], "failed")
    fleet.submit(service("chat", run="new", rollout=rollout | {"canary": []}))
    fleet.wait("1h")
    assert (fleet.serving, fleet.rollout.state) == (["new"], "complete")


def test_an_idle_service_is_judged_when_its_next_replica_starts():
    fleet, fields = Fleet(node("a", gpus=1)), {"replicas": "0..1"}
    fleet.submit(service("chat", run="good", **fields))
    fleet.demand("chat", 1)
    fleet.demand("chat", 0)
    fleet.wait("1h")
    fleet.submit(service("chat", run="typo", **fields))
    fleet.wait("1d")
    assert fleet.noticed("rolled_back") == []

    fleet.demand("chat", 1)
    fleet.wait("2s")

    assert fleet.serving == ["good"]


@pytest.mark.parametrize(("to", "ends_as"), [("new", "new"), ("typo", "good"), ("stuck", "good")])
def test_an_update_of_sleeping_replicas_leaves_as_many_asleep(to, ends_as):
    fleet, fields = Fleet(node("a", gpus=2)), {"replicas": "0..2", "offload": "vllm"}
    fleet.submit(service("chat", run="good", **fields))
    fleet.demand("chat", 16)
    fleet.demand("chat", 0)
    fleet.wait("1h")
    assert len(fleet.replicas(Stage.OFFLOADED)) == 2

    fleet.submit(service("chat", run=to, **fields))
    fleet.wait("1h")

    assert [fleet.commands[r.id] for r in fleet.replicas(Stage.OFFLOADED)] == [ends_as] * 2


def test_an_old_replicas_last_requests_do_not_count_against_the_deadline():
    fleet, fields = Fleet(node("a", gpus=1)), {"rollout": {"progress_deadline": "1m"}}
    fleet.run(service("chat", run="good", **fields))
    fleet.ignoring.add("chat")
    fleet.submit(service("chat", run="new", **fields))
    fleet.wait("10m")
    assert fleet.allocations("chat")[0].stage in LEAVING

    fleet.ignoring.clear()
    fleet.send()

    assert fleet.serving == ["new"]


@pytest.mark.parametrize(
    ("gpus", "replicas", "new_gpus", "with_job", "gap"),
    [
        (1, 1, 1, 0, True),
        (2, 1, 1, 0, False),
        (2, 2, 1, 0, False),
        (2, 2, 2, 0, True),
        (2, 1, 1, 1, False),
    ],
)
def test_a_gap_is_foretold_and_a_dry_run_changes_nothing(gpus, replicas, new_gpus, with_job, gap):
    fleet = Fleet(node("a", gpus=gpus))
    fleet.run(service("chat", run="good", replicas=replicas), *[job("train")] * with_job)
    records = set(map(encode, fleet.state.records()))

    [applied] = fleet.submit(service("chat", new_gpus, run="new", replicas=replicas), dry_run=True)

    assert ["causes a gap" in warning for warning in applied.warnings] == [True] * gap
    assert set(map(encode, fleet.state.records())) == records


def test_history_is_bounded_and_keeps_the_revision_to_go_back_to():
    fleet = updated("stuck")
    for number in range(30):
        fleet.submit(service("chat", run="stuck", env={"N": number}))
    assert len(fleet.workload("chat").revisions) == 10

    fleet.wait("16m")

    assert fleet.serving == ["good"]


def crash_loop(fleet, seconds, fail):
    until = fleet.now + seconds * SECOND
    while fleet.now < until:
        fleet.wait("500ms")
        if fleet.serving:
            fail()


@pytest.mark.parametrize("how", ["exits", "hangs"])
def test_a_replica_that_fails_soon_after_it_is_ready_does_not_keep_evicting_a_job(how):
    fleet = Fleet(node("a", gpus=1))
    fleet.run(job("train"))
    fleet.run(service("chat", run="frail"))
    fail = {
        "exits": lambda: fleet.finish("chat", 1),
        "hangs": lambda: fleet.answer("frail", 1, 1, unhealthy=True),
    }[how]

    crash_loop(fleet, 25, fail)
    assert len(fleet.evicted) == 3
    crash_loop(fleet, 1800, fail)
    assert len(fleet.evicted) < 10


def test_a_crash_loop_is_forgotten_after_ten_good_minutes():
    fleet = Fleet(node("a"))
    fleet.run(service("chat", run="frail"))
    crash_loop(fleet, 25, lambda: fleet.finish("chat", 1))
    assert len(fleet.noticed("started")) == 6
    fleet.wait("15m")

    fleet.finish("chat", 1)
    fleet.wait("1s")

    assert fleet.serving == ["frail"]
