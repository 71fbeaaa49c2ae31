"""Changing one's mind, through the commands and with a member's rights."""

import json
import time

import pytest

from harness.teams import User
from tidelane.model.errors import Forbidden, Refused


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
