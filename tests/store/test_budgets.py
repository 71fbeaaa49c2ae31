import pytest

from harness.billed import Billed, moment, price
from harness.core import job, node, queue
from tidelane.model.records import AdmissionHold


def budget(action, **fields):
    return {"type": "budget", "name": "team", "action": action, **fields}


@pytest.fixture
def fleet(database):
    return Billed(database, node("a", gpus=8))


def test_a_budget_fires_at_hour_25_survives_a_restart_and_resets_next_month(fleet):
    fleet.submit(budget("stop", gpu_hours=100))
    fleet.run(job("train", gpus=4))
    fleet.skip("10h")
    fleet.restart()
    assert fleet.reckon()[0].view.exhausted_by == "2026-03-02T01:00:00+00:00"

    fleet.skip("14h59m59s")
    assert fleet.reckon()[0].view.state == "warning"
    assert fleet.running == {"train"}

    fleet.skip("1s")
    assert fleet.reckon()[0].view.spent == 100
    assert fleet.state_of("train") == "cancelled"
    assert fleet.reason("train") == "budget team is spent until 2026-04-01"

    fleet.restart()
    fleet.submit(job("next", gpus=4))
    assert fleet.reckon()[0].exhausted
    assert "budget team is spent" in fleet.reason("next")

    fleet.now = moment("2026-04-01")
    assert fleet.reckon()[0].view.spent == 0
    assert fleet.running == {"next"}


def test_a_hold_covers_the_queues_below_and_lets_running_work_go_on(fleet):
    fleet.submit(price(2), queue("lab"), queue("vision", parent="lab"))
    fleet.submit(budget("hold", queue="lab", amount=10))
    fleet.run(job("first", queue="vision"), job("elsewhere", gpus=4))
    fleet.skip("5h")

    assert fleet.reckon()[0].view.spent == 10
    fleet.submit(job("held", queue="vision"), job("free"))
    assert fleet.running == {"first", "elsewhere", "free"}

    fleet.submit(budget("hold", queue="lab", amount=20))
    fleet.reckon()
    assert "held" in fleet.running


@pytest.mark.parametrize(("action", "bars"), [("warn", []), ("stop-renting", ["renting"])])
def test_the_milder_actions_stop_no_work(fleet, action, bars):
    fleet.submit(budget(action, user="ada", gpu_hours=1))
    fleet.run(job("first"))
    fleet.skip("2h")
    fleet.reckon()

    fleet.run(job("second"))
    assert [hold.bars for hold in fleet.state.table(AdmissionHold).values()] == bars


def test_a_period_begins_at_midnight_in_the_budgets_time_zone(fleet):
    fleet.submit(budget("warn", gpu_hours=1000, period="day", timezone="America/New_York"))
    fleet.run(job("train"))
    fleet.skip("7h")

    [standing] = fleet.reckon()

    assert (standing.view.spent, standing.view.exhausted_by) == (2, None)
    assert (standing.view.period, standing.view.timezone) == ("day", "America/New_York")
    assert standing.view.period_end == "2026-03-02T00:00:00-05:00"


@pytest.mark.parametrize(
    ("limit", "spent", "left"),
    [({"amount": 10}, 2 * (1 + 4), {"free"}), ({"gpu_hours": 2}, 2, {"free", "prepare"})],
)
def test_a_budget_stops_only_the_work_that_spends_it(fleet, limit, spent, left):
    fleet.submit(price(1, cpu=0.5), budget("stop", **limit))
    fleet.run(job("train"), job("prepare", gpus=0, cpu=8), job("free", gpus=0, memory="1GiB"))
    fleet.skip("2h")

    assert fleet.reckon()[0].view.spent == spent
    assert fleet.running == left
