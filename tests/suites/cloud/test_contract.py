"""What every provider promises, checked through its real class against its service's double."""

import asyncio
import os
import secrets
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pkgutil import resolve_name
from unittest.mock import patch

import pytest

from harness.accounts import ACCOUNTS, CLOUDS, in_process, open_account
from harness.cloud import Cloud
from harness.core import job
from harness.stormy_cloud import weather
from tidelane.model.errors import TidelaneError
from tidelane.model.fleet import InventoryListed, Machine, Requested
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import HOUR, MINUTE, NEVER, SECOND
from tidelane.pools.driver import PoolDriver
from tidelane.pools.provider import Declined, ProviderContext, open_provider

pytestmark = pytest.mark.timeout(600)
every_provider = pytest.mark.parametrize("account", ACCOUNTS, indirect=True)
every_cloud = pytest.mark.parametrize("account", CLOUDS, indirect=True)


class Pool:
    """A provider's calls, made as the driver makes them."""

    def __init__(self, account, run, folder, cluster, fields):
        self.account, self.run, self.machines = account, run, []
        self.spec = parse_spec({"type": "pool", "name": "burst"} | account.fields | fields)
        self.spec.check_runnable()
        context = ProviderContext(cluster, "https://head", folder, "ticket-{}".format, lambda: None)
        self.provider = open_provider(self.spec, context)

    def inventory(self):
        self.account.settle()
        return self.run(self.provider.list_instances(self.machines))

    def states(self):
        return {i.machine: i.state for i in self.inventory().instances if i.state != "gone"}

    def request(self, *nodes, offer=0):
        name = self.inventory().offers[offer].name
        machines = [
            Machine(n, self.spec.name, nodes[0], rank, name) for rank, n in enumerate(nodes)
        ]
        self.machines += machines
        self.run(self.provider.request(machines))

    def terminate(self):
        self.inventory()
        self.run(self.provider.terminate(self.machines))

    def held(self):
        return sorted(self.account.held(self.spec.name), key=lambda each: each.node)


@pytest.fixture
def account(request, tmp_path):
    with open_account(request.param, tmp_path) as account:
        yield account


@pytest.fixture
def open_pool(account, tmp_path):
    ours, pools = secrets.token_hex(4), []

    def open_pool(cluster=ours, **fields):
        pools.append(Pool(account, runner.run, tmp_path, cluster, fields))
        return pools[-1]

    with in_process(account), asyncio.Runner() as runner:
        yield open_pool
        for pool in pools:
            runner.run(pool.provider.close())


def fail(account, step, *faults):
    left = list(faults)
    account.fault = lambda asked: left.pop(0) if asked == step and left else None


@every_provider
def test_machines_come_are_seen_by_the_next_server_and_go(account, open_pool):
    pool = open_pool()
    pool.request("a", "B_2.x")

    assert [each.node for each in pool.held()] == ["B_2.x", "a"]
    assert open_pool().states().keys() == {"a", "B_2.x"}
    pool.terminate()
    pool.terminate()
    assert (pool.states(), pool.held()) == ({}, [])


@every_provider
def test_an_instance_without_a_record_is_swept_and_those_of_others_are_not(account, open_pool):
    open_pool().request("orphan")
    open_pool(cluster="another").request("of-another-cluster")
    (other := open_pool(name="other")).request("of-another-pool")
    pool, core = open_pool(), Cloud()
    core.submit(pool.spec.written())

    core.send(InventoryListed("burst", pool.inventory(), core.now))
    pool.machines = core.machines("returning")
    pool.terminate()

    assert [each.node for each in pool.held()] == ["of-another-cluster"]
    assert len(other.held()) == 1


@every_provider
def test_an_instance_that_was_taken_away_is_gone(account, open_pool):
    pool = open_pool()
    pool.request("a")
    account.take_away("a")

    assert pool.states() == {}


@every_provider
def test_no_instance_leaks_in_a_storm_and_no_pool_passes_its_limit(account, tmp_path):
    """`python -m benchmarks.storms PROVIDER` plays more seeds."""
    storms = [weather(seed, account, tmp_path) for seed in range(2)]

    assert sum(storm.crashes for storm in storms) > 0
    assert sum(storm.faults for storm in storms) > 5
    assert sum(len(storm.created) for storm in storms) > 5


@every_cloud
def test_spot_on_every_type_is_offered_before_on_demand_and_can_be_recalled(account, open_pool):
    types = [account.fields["instance_type"], account.other_type]
    pool = open_pool(instance_type=types, spot="prefer", spot_price=1.5, tags={"team": "vision"})
    offers = pool.inventory().offers

    pool.request("cheap")
    pool.request("dear", offer=2)
    account.give_notice("cheap")

    assert [(offer.name, offer.price) for offer in offers] == [
        *((f"{name}/spot", 1.5) for name in types),
        *((f"{name}/on-demand", None) for name in types),
    ]
    assert (offers[0].hardware.devices[0].model, len(offers[0].hardware.devices)) == account.gpus
    assert [(each.spot, each.tags["team"]) for each in pool.held()] == [
        (True, "vision"),
        (False, "vision"),
    ]
    assert pool.states() == {"cheap": "ending", "dear": "held"}


@every_cloud
def test_every_page_is_read_through_throttling(account, open_pool):
    pool = open_pool()
    pool.request(*"abcdefg")
    account.page_size = 5
    fail(account, "list", "throttled", None, "throttled")

    assert pool.states().keys() == set("abcdefg")


@every_cloud
def test_a_gang_that_a_zone_can_only_begin_moves_to_the_next_together(account, open_pool):
    pool, (first, second) = open_pool(), account.fields["zones"]
    scarce = account.fields["instance_type"], first
    account.fault = lambda step: account.full.add(scarce) if step == "created" else None

    pool.request("a", "b")

    assert [(each.node, each.zone) for each in pool.held()] == [("a", second), ("b", second)]
    assert pool.states() == {"a": "held", "b": "held"}
    for each in pool.held():
        assert f"\nticket-{each.node}\n" in each.boot_script
        assert f"--label=zone={second}" in each.boot_script
    account.fault = lambda step: None
    account.full.clear()
    pool.request("c")
    assert pool.held()[-1].zone == second, "the zone that ran short is tried last"


@every_cloud
def test_what_a_declined_gang_began_is_deleted_even_if_its_pool_goes_at_once(
    account, tmp_path, monkeypatch
):
    kind, zone = account.fields["instance_type"], account.fields["zones"][0]
    spec = parse_spec({"type": "pool", "name": "burst"} | account.fields | {"zones": zone})
    gang = [Machine(n, "burst", "a", rank, f"{kind}/on-demand") for rank, n in enumerate("ab")]
    records, wake, declines = [spec, gang], asyncio.Event(), []
    account.fault = lambda step: account.full.add((kind, zone)) if step == "created" else None
    client = resolve_name(f"tidelane.pools.{spec.provider}:{spec.provider.title()}Client")
    monkeypatch.setattr("tidelane.pools.driver.woken", lambda *_: asyncio.to_thread(account.settle))

    async def report(event):
        if isinstance(event, Requested):
            declines.append((event.declined, len(account.held("burst"))))
            records[:] = None, []
            lost_deletions.close()

    context = ProviderContext(secrets.token_hex(4), "https://head", tmp_path, str, wake.set)
    with in_process(account), ExitStack() as lost_deletions:
        lost_deletions.enter_context(patch.object(client, "delete"))
        asyncio.run(PoolDriver(context, wake, lambda: records, report, ()).run())

    assert (declines, account.held("burst")) == ([(True, 1)], [])


@every_cloud
def test_a_shortage_or_a_quota_is_declined_and_another_type_can_be_had(account, open_pool):
    scarce = account.fields["instance_type"]
    pool = open_pool(instance_type=[scarce, account.other_type])
    account.full.update((scarce, zone) for zone in account.fields["zones"])

    with pytest.raises(Declined, match="no capacity"):
        pool.request("a")
    fail(account, "create", "quota")
    with pytest.raises(Declined, match=r"(?i)quota|limit"):
        pool.request("b", offer=1)
    pool.request("c", offer=1)

    assert [each.node for each in pool.held()] == ["c"]


@every_cloud
def test_a_launch_whose_answer_is_lost_makes_one_instance_and_is_not_declined(account, open_pool):
    pool = open_pool()
    fail(account, "created", "error")
    pool.request("repeated")
    fail(account, "created", *["error"] * 20)

    with pytest.raises(TidelaneError) as raised:
        pool.request("lost")

    assert not isinstance(raised.value, Declined)
    assert [each.node for each in pool.held()] == sorted(pool.states()) == ["lost", "repeated"]


@every_cloud
def test_an_unknown_type_is_one_reason_and_the_other_types_go_on(account, open_pool):
    inventory = open_pool(instance_type=["huge-gpu", account.other_type]).inventory()

    region = account.fields["region"]
    assert inventory.trouble == f"{region} has no instance type huge-gpu. Correct instance_type."
    assert [offer.name for offer in inventory.offers] == [f"{account.other_type}/on-demand"]


@every_cloud
def test_missing_credentials_are_one_reason_until_they_come(account, open_pool):
    pool = open_pool()
    removed = {name: os.environ.pop(name) for name in account.credential_variables}

    with pytest.raises(TidelaneError, match=r"^the server has no [\w ]+ credentials\. [^\n]+$"):
        pool.inventory()
    os.environ.update(removed)

    assert pool.inventory().offers


def reserve(account, count, *hours):
    now = datetime.now(UTC).replace(microsecond=0)
    return account.reserve(count, tuple(now + timedelta(hours=h) for h in hours) or None)


@every_cloud
def test_a_reservation_is_offered_first_with_what_is_left_of_it(account, open_pool):
    name = reserve(account, 2)
    pool = open_pool(reservations=[name, f"{name}0"], reserved_price=2)

    pool.request("a")

    (reserved, rented), trouble = (inventory := pool.inventory()).offers, inventory.trouble
    assert (reserved.prepaid_left, reserved.price, reserved.ends_ns) == (1, 2, NEVER)
    assert not rented.prepaid
    assert trouble.endswith("Correct reservations.")
    assert pool.held()[0].zone == account.fields["zones"][1]
    with pytest.raises(Declined, match="no capacity"):
        pool.request("b", "c")
    assert len(pool.held()) == 1


@every_cloud
def test_blocks_are_offered_with_their_start_and_end_until_they_are_over(account, open_pool):
    blocks = [reserve(account, 4, *hours) for hours in [(-48, -24), (-1, 24), (48, 72)]]
    pool = open_pool(reservations=blocks, reserved_only=True)
    now_ns = datetime.now(UTC).timestamp() * SECOND

    pool.request("a")

    (current, coming), trouble = (inventory := pool.inventory()).offers, inventory.trouble
    assert (current.prepaid_left, coming.prepaid_left, trouble) == (3, 4, "")
    assert current.starts_ns <= now_ns + 23 * HOUR < current.ends_ns <= now_ns + 24 * HOUR
    assert round((coming.starts_ns - now_ns) / HOUR) == 48
    with pytest.raises(Declined):
        pool.request("early", offer=1)


@every_cloud
def test_the_core_takes_what_is_reserved_before_it_rents(account, open_pool):
    pool, core = open_pool(reservations=reserve(account, 1), nodes="0..2", price=5), Cloud()
    core.submit(pool.spec.written())
    core.send(InventoryListed("burst", pool.inventory(), core.now))

    for name in ("first", "second"):
        core.submit(job(name, account.gpus[1]))
        core.now += MINUTE
        core.send()

    assert [machine.offer.split("/")[1] for machine in core.machines()] == ["reserved", "on-demand"]
