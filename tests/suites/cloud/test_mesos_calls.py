"""The provider's calls against the double of Mesos's master. No task runs."""

import asyncio
import time
from pathlib import Path

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from harness.mesos_double import Mesos, Refusal, check
from tidelane.model.errors import TidelaneError
from tidelane.model.fleet import Machine
from tidelane.model.specs.pool_mesos import MesosPoolSpec
from tidelane.model.units import HOUR
from tidelane.pools.provider import Declined, ProviderContext, open_provider

FIELDS = {"name": "p", "provider": "mesos", "user": "u", "gpu": "H100:2", "cpu": 2, "memory": "4G"}


class Pool:
    """A provider, and the records that a server would keep for it."""

    def __init__(self, mesos, runner):
        self.mesos, self.run, self.machines, self.provider = mesos, runner.run, {}, None

    def open(self, **fields):
        async def opened():
            context = ProviderContext("c1", "http://127.0.0.1:1", Path(), str.upper, lambda: None)
            return open_provider(MesosPoolSpec(**FIELDS | fields, masters=self.mesos.urls), context)

        self.close()
        self.provider = self.run(opened())
        return self.list()

    def close(self):
        if self.provider:
            self.run(self.provider.close())

    def list(self):
        inventory = self.run(self.provider.list_instances(list(self.machines.values())))
        for each in inventory.instances:
            if each.handle and (machine := self.machines.get(each.machine)):
                self.machines[machine.id] = replace(machine, seen=True, handle=each.handle)
        return inventory

    def request(self, *names):
        machines = {name: Machine(name, "p", names[0], offer="task") for name in names}
        self.run(self.provider.request(list(machines.values())))
        self.machines |= machines

    def states(self):
        return {each.machine: each.state for each in self.list().instances}

    def until(self, condition):
        """The subscription is read only while the loop runs."""
        deadline_s = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline_s
            self.run(asyncio.sleep(0.01))

    def reaches(self, **states):
        self.until(lambda: self.states() == states)

    def loses_its_subscription(self):
        self.until(lambda: self.provider._subscription.failure)


@pytest.fixture
def mesos():
    with Mesos(masters=3) as mesos:
        mesos.add_agent(gpus=2)
        yield mesos


@pytest.fixture
def pool(mesos):
    with asyncio.Runner() as runner:
        yield (pool := Pool(mesos, runner))
        pool.close()


def calls(mesos, kind):
    return [call for call in mesos.calls if call["type"] == kind]


@pytest.mark.parametrize(
    "kill",
    [{}, {"task_id": "a"}, {"taskId": {"value": "a"}}, {"task_id": {"value": "a"}, "slave_id": {}}],
)
def test_the_double_refuses_what_the_schema_does(kill):
    check("scheduler.Call", {"type": "KILL", "kill": {"task_id": {"value": "a"}}})
    with pytest.raises(Exception, match=r"lacks|Failed to parse|only the names"):
        check("scheduler.Call", {"type": "KILL", "kill": kill})


def test_it_takes_offers_only_while_a_request_waits(mesos, pool):
    mesos.add_agent(gpus=2)
    pool.open()
    [framework] = mesos.frameworks.values()
    assert framework.suppressed

    pool.request("a")

    assert framework.suppressed
    pool.until(lambda: not mesos.offers)
    assert mesos.tasks["a"].resources == {("gpus", "*"): 2, ("cpus", "*"): 2, ("mem", "*"): 4096}


def test_a_gang_that_does_not_fit_whole_launches_nothing_and_keeps_no_offer(mesos, pool):
    pool.open(offer_wait="1s")

    with pytest.raises(Declined, match="no capacity for 2 nodes"):
        pool.request("a", "b")

    assert not mesos.tasks
    pool.until(lambda: not mesos.offers)


def test_requests_at_once_share_an_agent_and_use_what_is_reserved_first(mesos, pool):
    mesos.agents.clear()
    mesos.add_agent(gpus=5, reserved={("gpus", "ml"): 3, ("gpus", "web"): 8})
    pool.open(role="ml")

    async def together():
        groups = [Machine("a", "p"), Machine("b", "p")], [Machine("c", "p")], [Machine("d", "p")]
        await asyncio.gather(*map(pool.provider.request, groups))

    pool.run(together())

    assert [task.resources["gpus", "ml"] for task in mesos.tasks.values()] == [2, 1, 0, 0]


def test_agents_with_other_attributes_or_maintenance_ahead_are_passed_over(mesos, pool):
    soon = {"start": {"nanoseconds": time.time_ns() + HOUR}}
    mesos.add_agent(gpus=8, rack=7).unavailability = soon
    right = mesos.add_agent(gpus=2, rack=7, owner="Zoë")
    pool.open(attributes={"rack": 7})

    pool.request("a")

    assert mesos.tasks["a"].agent == right.id


def test_a_launch_on_an_offer_that_was_just_rescinded_is_seen_gone(mesos, pool):
    pool.open()
    mesos.before = lambda call: call["type"] == "ACCEPT" and mesos.rescind_offers()

    pool.request("a")

    [instance] = pool.list().instances
    assert instance.state == "gone"
    assert instance.note == "dropped by Mesos (Offer is no longer valid)"


def test_a_launch_whose_answer_is_lost_is_not_called_declined_and_is_found(mesos, pool):
    def lose(call):
        if call["type"] == "ACCEPT":
            raise Refusal(502, "Bad gateway")

    pool.open()
    mesos.after = lose

    with pytest.raises(TidelaneError) as failure:
        pool.request("a")

    assert not isinstance(failure.value, Declined)
    pool.reaches(a="held")


def test_every_update_is_acknowledged_and_a_failure_tells_why(mesos, pool):
    pool.open()
    pool.request("a")

    mesos.update("a", "TASK_FAILED", message="Command exited with status 127")

    pool.until(lambda: not mesos.tasks)
    assert len(calls(mesos, "ACKNOWLEDGE")) == 3
    assert "status 127" in pool.list().instances[0].note


def test_a_server_with_no_records_finds_its_framework_and_tasks(mesos, pool):
    pool.open()
    pool.request("a")
    pool.machines.clear()

    assert [each.machine for each in pool.open().instances] == ["a"]
    assert len(mesos.frameworks) == 1
    assert not pool.open(name="other").instances


def test_after_a_failover_a_task_is_unknown_until_its_agent_is_back(mesos, pool):
    pool.open()
    pool.request("a")
    pool.reaches(a="held")

    mesos.fail_over()
    pool.loses_its_subscription()

    assert pool.states() == {"a": "unknown"}
    mesos.agents["S0"].state = "registered"
    pool.reaches(a="held")
    assert len(mesos.frameworks) == 1


def test_no_second_framework_is_made_while_a_new_leader_may_not_know_the_first(mesos, pool):
    pool.open()
    pool.request("a")
    mesos.fail_over()

    with pytest.raises(TidelaneError, match="still waiting for its agents"):
        pool.open()

    mesos.agents["S0"].state = "registered"
    pool.reaches(a="held")


def test_a_task_on_an_unreachable_agent_is_not_taken_for_gone(mesos, pool):
    pool.open()
    pool.request("a")
    pool.reaches(a="held")
    mesos.agents["S0"].state = "unreachable"

    pool.open()
    pool.run(pool.provider.terminate([pool.machines["a"]]))

    assert pool.states() == {"a": "unknown"}


def test_it_subscribes_again_when_heartbeats_stop(mesos, pool):
    mesos.heartbeat_s = 0.2
    pool.open()

    mesos.mute = True
    pool.loses_its_subscription()
    mesos.heartbeat_s = 15
    pool.list()

    first, second = calls(mesos, "SUBSCRIBE")
    assert "framework_id" not in first
    assert second["framework_id"]["value"] in mesos.frameworks


def test_a_framework_that_was_torn_down_begins_anew_and_its_tasks_are_gone(mesos, pool):
    pool.open()
    pool.request("a")
    pool.reaches(a="held")

    mesos.tear_down(*mesos.frameworks)
    pool.loses_its_subscription()

    assert pool.states() == {"a": "gone"}
    pool.request("b")
    pool.reaches(a="gone", b="held")


def test_credentials_are_asked_for_checked_and_read_anew(mesos, pool, tmp_path):
    mesos.credentials, secret = ("ops", "s3cret"), tmp_path / "secret"
    secret.write_text("wrong\n")

    with pytest.raises(TidelaneError, match="Add principal and secret_file"):
        pool.open()
    with pytest.raises(TidelaneError, match="does not accept its credentials"):
        pool.open(principal="ops", secret_file=str(secret))

    secret.write_text("s3cret\n")
    assert pool.list().offers


def test_a_role_that_is_not_allowed_is_the_reason(mesos, pool):
    mesos.roles = ["web"]

    with pytest.raises(TidelaneError, match="Mesos ended the subscription: Not authorized"):
        pool.open(role="ml")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"memory": "1TiB"}, "has 1048576 MiB of memory (the most is 16384)"),
        ({"attributes": {"rack": "r9"}}, "no Mesos agent has the attributes rack:r9"),
    ],
)
def test_a_node_that_no_agent_could_hold_is_not_offered(pool, fields, reason):
    inventory = pool.open(**fields)

    assert not inventory.offers
    assert reason in inventory.trouble


@pytest.mark.parametrize("url", ["zk://a:2181/mesos", "a:5050", "http://u:p@a", "http://a:port"])
def test_a_master_is_a_plain_url(url):
    with pytest.raises(ValidationError, match="masters"):
        MesosPoolSpec(**FIELDS, masters=url)
