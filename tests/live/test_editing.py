"""Changing one's mind, through the commands and with a member's rights."""

import inspect
import json
import time

import pytest

from harness.teams import User
from tidelane.cli.commands.run import run
from tidelane.model.errors import Forbidden, Refused
from tidelane.model.specs.workloads import JobSpec


def test_a_job_is_held_edited_and_released_from_the_command_line(box):
    id_ = box.submit("later", "echo ran", begin="2h").id

    assert "put on hold by its owner" in box.cli("hold", "later").stdout
    edited = box.cli("edit", "later", "--priority=3", "--begin=now", "--json")
    assert box.cli("release", "later").returncode == 0

    assert json.loads(edited.stdout).items() >= {"id": id_, "priority": 3, "hold": "owner"}.items()
    assert box.client.wait(id_).state == "succeeded"


def test_a_member_cannot_edit_past_their_grant_or_a_policy(box):
    rule = {"validate": "!has(workload.max_duration) || workload.max_duration <= 7200"}
    box.client.apply(
        [
            {"type": "queue", "name": "closed", "members": ["bob"]},
            {"type": "queue", "name": "rush"},
            {"type": "grant", "name": "rush", "to": ["ada"], "queue": "rush", "priority": 50},
            {"type": "policy", "name": "short", "message": "Two hours at most.", **rule},
        ]
    )
    ada, bob = User(box, "ada").client, User(box, "bob").client
    job = ada.submit({"name": "mine", "run": "true", "begin": "1h"})
    assert job.begin_at == pytest.approx(time.time() + 3600, abs=120)

    for fields, words in (
        ({"priority": 11}, "a priority above 10"),
        ({"queue": "closed"}, "not a member of closed"),
        ({"max_duration": "3h"}, "Two hours at most"),
        ({"max_duration": "0s"}, "would end the job at once"),
        ({"tier": "online"}, "it cannot be edited"),
        ({"begin": "soon"}, "neither a delay nor a time"),
    ):
        with pytest.raises(Refused, match=words):
            ada.edit("mine", **fields)
    assert ada.edit("mine", queue="rush", priority=50).priority == 50
    with pytest.raises(Refused, match="a priority above 10"):
        ada.edit("mine", queue="default")
    with pytest.raises(Forbidden):
        bob.edit(job.id, priority=0)

    box.client.edit(job.id, priority=900)
    assert ada.edit("mine", max_duration="1h").priority == 900
    assert "priority: 50 -> 900" in str(User(box).get("/audit", target="job/mine"))
    box.client.delete("policy", "short")


def test_only_the_failed_jobs_of_a_sweep_run_again(box):
    script = 'echo "$LR $OPT" >> ran; [ -e mended ] || [ "$LR" = 0.1 ]'
    spec = {"type": "job", "name": "grid", "run": script, "workdir": str(box.folder)}
    spec["sweep"] = {"OPT": ["sgd", "adam w"], "LR": [0.1, "1e-5"]}
    box.client.apply([spec])
    assert box.client.wait("grid").state == "failed"
    assert box.client.describe("grid.3").sweep_values == {"LR": "1e-5", "OPT": "adam w"}
    (box.folder / "mended").touch()

    assert box.cli("rerun", "grid").returncode == 0

    assert box.client.wait("grid").state == "succeeded"
    ran = (box.folder / "ran").read_text().splitlines()
    assert sorted(ran[:4]) == ["0.1 adam w", "0.1 sgd", "1e-5 adam w", "1e-5 sgd"]
    assert sorted(ran[4:]) == ["1e-5 adam w", "1e-5 sgd"]
    assert box.client.apply([spec])[0].action == "unchanged"
    with pytest.raises(Refused, match="every job of grid succeeded"):
        box.client.rerun("grid")


def test_filters_cancel_only_the_callers_jobs_that_match(box):
    ada, bob = User(box, "ada").client, User(box, "bob").client
    theirs = bob.submit({"name": "try-1", "run": "true", "hold": True})
    ada.submit({"name": "keep", "run": "true", "hold": True, "labels": {"tag": "old"}})
    ada.submit({"name": "try-1", "run": "true", "hold": True, "array": 300})
    box.submit("busy", "sleep 600", gpu=1, array=100)
    box.reaches("busy.1", "running")

    assert [w.name for w in ada.cancel_jobs(labels={"tag": "old"}, dry_run=True)] == ["keep"]
    assert len(ada.cancel_jobs(name="try-*")) == 1
    with pytest.raises(Forbidden):
        ada.cancel_jobs(owner="*")
    assert len(json.loads(box.cli("cancel", "--state=pending", "--json").stdout)) == 98

    ada.wait("try-1")
    assert [w.name for w in box.client.workloads()] == [theirs.name, "keep", "busy.0", "busy.1"]


def test_run_takes_the_fields_of_a_job(box):
    flags = ["--sweep=SEED=1,2", "--label=team=vision", "--grace=5s", "--set=after_any=[first]"]
    box.submit("first", "true")

    done = box.cli("run", "--name=seeds", *flags, "--", "printenv", "SEED")

    assert (done.returncode, done.stdout) == (0, "1\n2\n")
    wanted = {"labels": {"team": "vision"}, "grace": "5s", "after_any": ["first"]}
    assert box.client.describe("seeds").spec.items() >= wanted.items()
    assert "twice" in box.cli("run", "--sweep=SEED=1", "--sweep=SEED=2", "--", "true").stderr


def test_each_option_of_run_is_named_as_its_field():
    options = set(inspect.signature(run).parameters)

    assert options - set(JobSpec.model_fields) == {
        "context",
        "command",
        "email",
        "webhook",
        "settings",
        "detach",
        "as_json",
    }
