import csv
from fractions import Fraction

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sqlalchemy import delete, func, select

from harness.billed import Billed, moment, price
from harness.core import job, node, service
from tidelane.accounting.exports import FOCUS_DIMENSIONS, focus_csv, plain_csv
from tidelane.model import events
from tidelane.model.calendar import zone_of
from tidelane.model.errors import Refused
from tidelane.model.fleet import Machine, MachineStage
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import HOUR
from tidelane.store import ledger
from tidelane.store.schema import metadata, meters


@pytest.fixture
def fleet(database):
    cluster = Billed(database, node("a", gpus=2))
    cluster.submit(price(3))
    return cluster


def test_work_pays_for_its_share_and_the_rest_is_idle(fleet):
    fleet.run(job("whole"), job("half", gpus=0.5))
    fleet.skip("2h")
    fleet.finish("whole")
    fleet.skip("2h")

    assert fleet.costs() == {"whole": 6, "half": 6, "idle": 12}
    assert fleet.statement("queue").total == 24


def test_a_job_pays_while_its_owner_pauses_it(fleet):
    fleet.run(job("train", gpus=2))
    fleet.send(events.SetHeld(fleet.workload("train").id, True))
    fleet.skip("1h")

    assert fleet.costs() == {"train": 6, "idle": 0}


def test_a_job_does_not_pay_while_it_is_offloaded(fleet):
    fleet.run(job("train", gpus=2, offload="torch"))
    fleet.report("train", can_offload=True, state_mib=1024)
    fleet.skip("1h")
    fleet.run(job("urgent", gpus=2, priority=9))
    fleet.skip("2h")

    assert fleet.state_of("train") == "offloaded"
    assert fleet.costs() == {"train": 6, "urgent": 12, "idle": 0}


def test_a_lent_gpu_is_billed_once_and_the_replica_pays_for_the_pauses(database):
    fleet = Billed(database, node("a", gpus=1))
    fleet.submit(price(4))
    fleet.run(service("chat", gpu_memory="30GiB"))
    fleet.skip("1h")
    fleet.run(job("train", gpu_memory="30GiB"))
    fleet.skip("1h")
    fleet.reflex_paused("train", "10m")
    fleet.restart()
    fleet.reflex_paused("train", "5m")

    assert fleet.costs() == {"chat": 4 + 1, "train": 3, "idle": 0}


def test_a_new_price_leaves_the_past_alone_unless_it_says_since_when(fleet):
    fleet.run(job("train", gpus=2))
    fleet.skip("1h")
    fleet.submit(price(5))
    fleet.skip("1h")
    assert fleet.costs()["train"] == 6 + 10

    fleet.submit(price(1, since="2026-03-01T00:30Z"))
    assert fleet.costs()["train"] == 3 + 3


def test_the_nearest_price_holds_and_a_tiers_difference_has_its_own_line(database):
    fleet = Billed(database, node("a", gpus=2), node("b", gpus=1, model="L4"))
    fleet.submit(price(1), price(4, "h", gpu="h100"), price(3, "cheap", gpu="H100", tier="offline"))
    fleet.run(job("big", gpus="H100:1"), job("small", gpus="L4:1"))
    fleet.skip("1h")

    assert fleet.costs() == {"big": 3, "small": 1, "idle": 4, "tier": 1}
    whole = fleet.statement("model")
    assert (whole.billed, whole.idle, whole.tier_difference, whole.total) == (4, 4, 1, 4 + 4 + 1)


def test_a_rented_machine_costs_before_it_joins_and_until_it_is_seen_gone(fleet):
    machine = Machine("r", "burst", stage=MachineStage.RETURNING, gpus=8, price_micro=7_000_000)
    for held, hours in ((False, 1), (True, 2)):
        fleet.state.put(replace(machine, held=held))
        fleet.ledger.settle(fleet.state, fleet.now, everything=True)
        fleet.now += hours * HOUR
    fleet.state.drop(machine)
    fleet.ledger.settle(fleet.state, fleet.now, everything=True)
    fleet.now += HOUR

    assert fleet.costs("pool") == {"burst": 8 * 2 * 7, "idle": 2 * 4 * 3}


def test_work_pays_for_the_cpu_and_memory_that_it_books(database):
    fleet = Billed(database, node("a", gpus=1, cpu=8, memory="64GiB"))
    fleet.submit(price(3, cpu=0.5, memory=0.25))
    fleet.run(job("train", cpu=2, memory="8GiB"), job("prepare", gpus=0, cpu=4, memory="512MiB"))
    fleet.skip("1h")
    fleet.restart()
    fleet.skip("1h")

    assert fleet.costs() == {"train": 6 + 2 + 4, "prepare": 4 + 0.25, "idle": 2 + 27.75}
    lines = fleet.statement("resource").lines
    used = {
        n.group["resource"]: (n.gpu_hours, n.cpu_hours, n.memory_gib_hours, n.cost)
        for n in lines
        if n.kind == "usage"
    }
    assert used == {"gpu": (2, 0, 0, 6), "cpu": (0, 12, 0, 6), "memory": (0, 0, 17, 4.25)}
    row, _ = csv.DictReader(plain_csv(fleet.statement("queue")).splitlines())
    assert (row["gpu_hours"], row["cpu_hours"], row["memory_gib_hours"]) == ("2.0", "12.0", "17.0")


def test_what_is_written_for_a_job_does_not_grow_with_the_jobs_beside_it(fleet):
    def largest_row():
        with fleet.database.connect() as connection:
            return connection.scalar(select(func.max(func.length(meters.c.meter))))

    fleet.submit(price(None, "cores", cpu=1))
    fleet.run(job("train", cpu=1), job("first", gpus=0, cpu=1))
    before = largest_row()
    fleet.run(*(job(f"j{n}", gpus=0, cpu=1) for n in range(20)))
    assert largest_row() == before

    fleet.skip("1h")
    fleet.finish("j0")
    fleet.restart()
    fleet.skip("1h")
    fleet.send(events.NodeGone("a", "gone"))
    fleet.skip("1h")
    costs = fleet.costs()
    assert (costs["j0"], costs["j1"], costs["idle"]) == (1, 2, 2 * 3 + 106 + 107)
    assert largest_row() is None


def test_cpu_shows_only_while_it_has_a_price_which_may_reach_back(fleet):
    fleet.run(job("prepare", gpus=0, cpu=4))
    fleet.skip("2h")
    assert fleet.costs() == {"idle": 12}

    fleet.submit(price(None, "cores", cpu=1, since="2026-03-01T01:00Z"))

    assert fleet.costs() == {"prepare": 4, "idle": 12 + 124}
    assert fleet.statement("queue").unpriced_gpu_hours == 0


def test_a_job_that_gives_way_pays_for_no_cpu_meanwhile(database):
    fleet = Billed(database, node("a", gpus=1, cpu=4))
    fleet.submit(price(None, cpu=1))
    fleet.run(service("chat", gpu_memory="30GiB"), job("train", gpu_memory="30GiB", cpu=4))
    fleet.skip("1h")
    fleet.reflex_paused("train", "15m")

    assert fleet.costs() == {"train": 3, "chat": 0, "idle": 1}


def test_the_rent_of_a_machine_covers_its_cpu_unless_its_pool_has_a_price_for_that(fleet):
    machine = Machine("r", "burst", stage=MachineStage.JOINED, held=True, gpus=1, price_micro=10**7)
    fleet.send(node("r", gpus=1, cpu=8))
    fleet.state.put(replace(fleet.state.nodes["r"], pool="burst"))
    fleet.state.put(machine)
    fleet.ledger.settle(fleet.state, fleet.now, everything=True)
    declared = [parse_spec(price(None, "all", cpu=1))]
    for specs in (declared, [*declared, parse_spec(price(None, "own", cpu=2, pool="burst"))]):
        fleet.ledger.prices = fleet.ledger.prices.following(specs, fleet.now)
        fleet.now += HOUR

    assert fleet.costs("pool") == {"burst": 10 + (10 + 16), "idle": 2 * 128}


@pytest.mark.parametrize(
    ("fields", "cause"), [({}, "it has no amount"), ({"gpu": "L4", "cpu": 1}, "not by GPU model")]
)
def test_a_price_that_cannot_apply_is_refused(fields, cause):
    with pytest.raises(Refused, match=cause):
        parse_spec(price(None, **fields))


def test_days_are_as_long_as_their_time_zone_makes_them(database):
    fleet = Billed(database, node("a", gpus=1), at="2026-03-27T23:00Z")
    fleet.skip("71h")

    lines = fleet.statement("queue", every="day", zone=zone_of("Europe/Berlin")).lines

    assert [(line.start, line.gpu_hours) for line in lines] == [
        ("2026-03-28T00:00:00+01:00", 24),
        ("2026-03-29T00:00:00+01:00", 23),
        ("2026-03-30T00:00:00+02:00", 24),
    ]


def test_a_formula_or_an_escape_in_a_label_stays_text_in_csv(fleet):
    fleet.run(job("a", labels={"team": "=SUM(A1)"}), job("b", labels={"team": "\x1b[2J;@x"}))
    fleet.skip("1h")

    rows = csv.DictReader(plain_csv(fleet.statement("label:team")).splitlines())

    assert {row["label:team"] for row in rows} == {"'=SUM(A1)", "\\u001b[2J;'@x", ""}


def test_focus_rows_add_up_and_give_times_in_utc(fleet):
    fleet.run(job("train", labels={"team": "vision"}))
    fleet.skip("1h")
    daily = fleet.statement(
        *FOCUS_DIMENSIONS, end=fleet.now, every="day", zone=zone_of("Asia/Tokyo")
    )

    used, idle = csv.DictReader(focus_csv(daily, "abc").splitlines())

    assert (used["BilledCost"], idle["BilledCost"]) == ("3.000000", "3.000000")
    assert (used["ResourceName"], used["Tags"]) == ("ada/train", '{"team":"vision"}')
    assert used["BillingPeriodStart"] == "2026-02-28T15:00:00Z"
    assert used["ChargePeriodEnd"] == "2026-03-01T01:00:00Z"


PICK = st.integers(0, 7)
STEPS = st.one_of(
    st.tuples(st.just("skip"), st.integers(1, 30 * 3600 * 10**9)),
    st.tuples(st.just("price"), st.integers(0, 9_999_999)),
    st.tuples(st.just("job"), st.sampled_from([0.3, 0.7, 1, 2])),
    st.tuples(st.just("service"), st.sampled_from([0.5, 1])),
    st.tuples(st.sampled_from(["cancel", "hold", "reflex", "restart", "node", "settle"]), PICK),
)


class Scene:
    """Plays steps, and works the fleet's cost out on its own from GPUs, price and time."""

    def __init__(self, database, at):
        with database.begin() as connection:
            for table in metadata.sorted_tables:
                if table.name != "format":
                    connection.execute(delete(table))
        self.fleet = Billed(database, node("a", gpus=2), at=at)
        self.names, self.gpus, self.micros, self.cost = [], 2, 0, Fraction(0)
        for step in (("price", 3_333_333), ("service", 1), ("job", 0.7), ("job", 1)):
            self.play(*step)

    def play(self, step, value):
        fleet, name = self.fleet, f"w{len(self.names)}"
        live = [w for w in fleet.state.workloads.values() if not w.outcome]
        chosen = live[int(value) % len(live)] if live else None
        if step == "skip":
            hosts = (1 if self.gpus == 2 else 2) * (128 * 41_003 + 2048 * 5_017)
            self.cost += Fraction((self.gpus * self.micros + hosts) * value, HOUR)
            fleet.now += value
            fleet.send()
        elif step == "price":
            self.micros = value
            fleet.submit(
                price(f"{value // 10**6}.{value % 10**6:06}", cpu=0.041003, memory=0.005017)
            )
        elif step in ("job", "service"):
            fields = {"gpu_memory": "20GiB", "priority": len(self.names) % 3, "labels": {"n": name}}
            fields |= {"cpu": 1.3, "memory": "777MiB"}
            fleet.submit({"type": step, "name": name, "gpu": value, **fields}, owner=name[-1])
            fleet.report(name, can_offload=step == "job", state_mib=1024)
            self.names.append(name)
        elif step == "node":
            self.gpus = 5 if self.gpus == 2 else 2
            fleet.send(node("b", gpus=3) if self.gpus == 5 else events.NodeGone("b", "gone"))
        elif step == "restart":
            fleet.restart()
        elif step == "settle":
            fleet.ledger.settle(fleet.state, fleet.now)
        elif chosen and step == "cancel":
            fleet.cancel(chosen.name)
        elif chosen and not chosen.is_service and step == "hold":
            fleet.send(events.SetHeld(chosen.id, not chosen.held))
        elif step == "reflex":
            for workload in live:
                fleet.reflex_paused(workload.name, f"{value * 77}m")


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    steps=st.lists(STEPS, min_size=12, max_size=30),
    at=st.sampled_from(["2026-03-28T20:00Z", "2026-10-31T01:00Z", "2026-12-30T12:00Z"]),
    zone=st.sampled_from(["Europe/Berlin", "America/New_York", "Asia/Kathmandu"]),
)
def test_billed_plus_idle_is_exactly_the_fleets_cost(database, monkeypatch, steps, at, zone):
    monkeypatch.setattr(ledger, "BLOCK_INTERVALS", 5)
    scene = Scene(database, at)
    for step in steps:
        scene.play(*step)
        scene.play("skip", 1_234_567_890_123)

    for by, every in (("workload", None), ("user", "day"), ("label:n", "month"), ("pool", "day")):
        lines = scene.fleet.statement(by, every=every, zone=zone_of(zone)).lines
        assert {line.kind for line in lines} == {"usage", "idle"}
        assert sum(line.cost_micros for line in lines) == int(scene.cost + Fraction(1, 2))
        assert min(min(line.gpu_hours, line.cpu_hours, line.cost) for line in lines) >= 0


def test_a_year_of_a_large_node_overflows_nothing(database):
    fleet = Billed(database, node("a", gpus=1024))
    fleet.submit(price("99.999999"))
    fleet.now = moment("2027-03-01")

    assert fleet.statement("queue").lines[0].cost_micros == 1024 * 8760 * 99_999_999
