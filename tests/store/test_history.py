import pytest
from sqlalchemy import func, select

from tidelane.server.monitoring.history import RINGS, History
from tidelane.store.history import Period, history

HOUR, DAY = 3600, 86_400
START = 20_000 * DAY


def live_through(past, start, seconds, every=60, peak=0, price=0, **gpus):
    for now in range(start, start + seconds, every):
        sums = {use: count * every for use, count in gpus.items()}
        cost = price * sum(sums.values()) / HOUR
        past.add(now, Period(seconds=every, peak=peak, cost=cost, **sums))
    return start + seconds


def tide(past, window, now):
    return past.tide(window, now, "USD", [])


def test_only_training_on_gpus_that_the_peak_needs_counts_as_reclaimed(database):
    past = History(database)
    now = live_through(past, START, HOUR, peak=6, price=2, serving=6, training=2)
    now = live_through(past, now, 2 * HOUR, peak=1, price=2, serving=1, training=7)

    day = tide(past, "24h", now)

    assert day.reserved_gpus == 6
    assert day.reclaimed_gpu_hours == pytest.approx(10)
    assert day.reclaimed_value == pytest.approx(20)
    assert day.gpu_hours.training == pytest.approx(16)


def test_a_fleet_without_services_or_prices_reclaims_nothing(database):
    past = History(database)
    now = live_through(past, START, HOUR, training=8)

    hour = tide(past, "1h", now)

    assert (hour.reclaimed_gpu_hours, hour.reclaimed_value) == (0, None)


def test_history_survives_a_restart_and_shows_the_outage_as_a_gap(database):
    before = History(database)
    now = live_through(before, START, 570, every=30, idle=8)
    before.save()
    now = live_through(before, now, 30, every=30, idle=8)
    before.save()

    after = History(database)
    now = live_through(after, now + HOUR, 600, training=8)

    assert tide(after, "24h", now).series["idle"] == [8, 8, None, 0, 0]
    assert tide(after, "24h", now).gpu_hours.idle == pytest.approx(8 / 6)


def test_storage_is_bounded_however_long_the_server_runs(database):
    past, now = History(database), START
    for _ in range(12):
        now = live_through(past, now, 60 * DAY, every=6 * HOUR, idle=8)
        past.save()

    with database.connect() as connection:
        rows = connection.scalar(select(func.count()).select_from(history))

    assert rows == sum(ring.length for ring in RINGS.values())


def test_a_clock_that_is_set_back_loses_no_gpu_time(database):
    past = History(database)
    now = live_through(past, START, HOUR, idle=1)
    past.save()
    live_through(past, now - 1800, 600, idle=1)
    past.save()

    assert tide(History(database), "24h", now).gpu_hours.idle == pytest.approx(7 / 6)
