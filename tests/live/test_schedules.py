"""A schedule outlives the request that was admitted, so each run is judged again."""

import pytest

from harness.live import until
from harness.teams import User

YEARLY = {"run": "true", "cron": "@yearly"}
GRANT = {"type": "grant", "name": "rush", "to": ["group:lab"], "priority": 50}


def says(user, name, words):
    until(lambda: words in user.client.describe(name).reason)


def run_now(user, name):
    """Returns once the next run has been let through."""
    id_ = user.client.edit(name, begin="0s").id.partition(".")[0]
    assert user.client.wait(id_).state == "succeeded"


@pytest.mark.parametrize(("array", "first"), [({}, "eval"), ({"array": 2}, "eval.0")])
def test_a_run_waits_while_a_policy_or_the_loss_of_a_grant_refuses_it(box, array, first):
    box.client.apply([GRANT])
    ada = User(box, "ada", groups=["lab"])
    ada.submit("eval", priority=50, **YEARLY, **array)
    run_now(ada, "eval")
    says(ada, first, "waits for its begin time")

    box.client.delete("grant", "rush")
    says(ada, first, "a priority above 10 is an admin's to grant")
    id_ = ada.client.edit("eval", begin="0s").id
    box.client.apply([{"type": "policy", "name": "no", "validate": "false", "message": "Not now."}])
    box.client.apply([GRANT])
    until(lambda: ada.client.describe(id_).reason.endswith("refused: policy no: Not now."))

    box.client.delete("policy", "no")
    assert ada.client.wait(id_).state == "succeeded"
    assert "Not now." in str(User(box).get("/audit", target="job/eval"))


def test_a_run_keeps_what_an_admin_gave_it_and_gets_the_defaults_of_the_day(box):
    ada = User(box, "ada")
    box.client.edit(ada.submit("given", **YEARLY).id, priority=900)
    box.client.apply([{"type": "policy", "name": "limit", "defaults": {"max_duration": "1h"}}])

    until(lambda: ada.client.describe("given").spec.get("max_duration") == "1h")
    run_now(ada, "given")
    run_now(ada, "given")

    assert ada.client.describe("given").priority == 900
    box.client.delete("policy", "limit")


def test_revoking_a_users_tokens_stops_their_schedule(box):
    eve, admin = User(box, "eve"), User(box)
    eve.submit("left", **YEARLY)

    admin.call("DELETE", "/tokens/eve")

    says(admin, "eve/left", "the tokens of eve were revoked")
