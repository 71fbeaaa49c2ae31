from datetime import UTC, datetime
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from tidelane.forecast.backtest import backtest
from tidelane.forecast.calendar import booked_windows
from tidelane.forecast.forecaster import Forecaster
from tidelane.forecast.margins import margin_for
from tidelane.forecast.outline import outline
from tidelane.forecast.seasonal import Fits, Seasons
from tidelane.formats.traffic import read_traffic
from tidelane.model.errors import Refused
from tidelane.model.records import Workload
from tidelane.model.shape import shape_of
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import DAY, HOUR, MINUTE, SECOND


def spec_of(**fields):
    fields = {"replicas": "0..100", "concurrency": 1, **fields}
    return parse_spec({"type": "service", "name": "chat", **fields})


def forecast_from(points, now_ns):
    forecaster, spec = Forecaster(), spec_of()
    if points:
        forecaster.seed(now_ns, *zip(*points, strict=True))
    service = Workload("s", "chat", "ada", spec, shape_of(spec), 1, 0)
    return forecaster.forecast(now_ns, service, 5 * SECOND, MINUTE)


def office_hours(days):
    """Busy from 09:00 to 17:00, five days a week."""
    hours = np.arange(24 * days)
    return np.where((hours % 24 >= 9) & (hours % 24 < 17) & (hours // 24 % 7 < 5), 40.0, 4.0)


def test_it_expects_the_morning_on_a_weekday_and_not_on_a_saturday():
    friday, saturday = (Seasons(office_hours(28)[: day * 24 + 9], 24) for day in (25, 26))

    assert friday.predict(1).expected > 30
    assert saturday.predict(1).expected < 15


def test_it_follows_a_shift_in_level_across_a_gap():
    values = office_hours(11)
    values[5 * 24 : 6 * 24 + 3] = np.nan
    values[9 * 24 :] *= 4

    assert Seasons(values[: 10 * 24 + 12], 24).predict(1).expected == pytest.approx(160, rel=0.2)


def test_it_follows_a_ramp_on_its_first_day():
    assert Seasons(np.linspace(10, 40, 60), 288).predict(6).expected == pytest.approx(43, abs=1.5)


def test_it_only_reacts_once_the_pattern_has_failed_for_a_day():
    values = office_hours(12)
    values[10 * 24 :] = 4

    prediction = Seasons(values[: 11 * 24 + 9], 24).predict(1)

    assert (prediction.following, prediction.expected) == (False, 4)


@pytest.mark.parametrize(
    ("points", "worst"),
    [([], 0), ([(600, 3)], 3), ([(0, 3), (1800, 3), (3600, 3)], 3), ([(0, 0), (3600, 0)], 0)],
)
def test_an_empty_single_or_constant_history_asks_for_no_more_than_it_shows(points, worst):
    forecast = forecast_from(points, HOUR)

    assert (forecast.worst, forecast.start.spread, forecast.floors) == (worst, 0, ())
    assert all(window.replicas == worst for window in forecast.ceilings)


def test_an_outline_of_one_point_is_level():
    assert {point.upper for point in outline(np.array([2.0]), DAY).prediction} == {2}


def test_a_stricter_target_or_a_slower_start_gets_a_wider_margin():
    demand = np.random.default_rng(0).poisson(20, 17_280).astype(float)

    def spread(lead_ns, **fields):
        return margin_for(demand, demand * 0, lead_ns, spec_of(**fields)).spread

    assert spread(MINUTE, max_unserved="0.01%") > spread(MINUTE) > spread(5 * SECOND) > 0
    assert spread(MINUTE, max_wait="1m") == 0


def test_a_history_comes_back_from_its_chunks():
    first, second = Forecaster(), Forecaster()
    for minute in range(30):
        first.observe(DAY + minute * MINUTE, minute)

    for chunk in first.peaks.take_unsaved():
        second.peaks.restore(*chunk)
    second.observe(DAY + 30 * MINUTE, 7)

    assert second.peaks.before(DAY + 35 * MINUTE).tolist() == [4, 9, 14, 19, 24, 29, 7]


def test_a_schedule_keeps_to_its_days_and_to_its_zones_clock_change():
    booking = {"at": "9:00", "lasts": "1h", "replicas": 8, "days": "sat..sun"}
    schedule = spec_of(schedule=[{**booking, "timezone": "Europe/Berlin"}]).schedule
    friday_ns = int(datetime(2027, 3, 26, 12, tzinfo=UTC).timestamp()) * SECOND

    windows = booked_windows(schedule, friday_ns)

    assert [(window.from_ns - friday_ns) // HOUR for window in windows] == [20, 43]


@pytest.mark.parametrize(
    ("booking", "message"),
    [
        ({"at": "25:00"}, "is not a time"),
        ({"timezone": "../Mars"}, "is not a time zone"),
        ({"replicas": 101}, 'Write "replicas: 0..101"'),
    ],
)
def test_a_wrong_schedule_is_refused(booking, message):
    with pytest.raises(Refused, match=message):
        spec_of(schedule=[{"at": "09:00", "lasts": "1h", "replicas": 1, **booking}])


@pytest.mark.parametrize("name", ["azure2024_code_hourly", "burstgpt_conv_hourly"])
def test_it_beats_both_rules_of_thumb_on_public_traffic(reference, name):
    values = np.array(read_traffic(reference / f"data/traffic/{name}.csv").values)

    record = backtest(values, per_day=24, max_predictions=200)

    assert record.loss < min(record.loss_of_last_value, record.loss_of_yesterday)


def test_a_fit_that_is_kept_predicts_from_the_latest_values():
    values, fits = office_hours(14), Fits()
    night = Seasons(values[: 10 * 24 + 5], 24, fits).predict(1)

    morning = Seasons(values[: 10 * 24 + 9], 24, fits).predict(1)

    assert night.expected == pytest.approx(values[10 * 24 + 5], rel=0.2)
    assert morning.expected == pytest.approx(values[10 * 24 + 9], rel=0.2)


def test_a_surprise_has_the_fits_made_again():
    chat, start_ns, minute_ns = SimpleNamespace(id="chat", service=spec_of()), 3 * DAY, DAY // 1440
    running, restarted = Forecaster(), Forecaster()
    for forecaster in (running, restarted):
        forecaster.seed(start_ns, np.arange(72) * 3600.0, office_hours(3))
    running.forecast(start_ns, chat, 0, minute_ns)
    for forecaster, minute in product((running, restarted), range(15)):
        forecaster.observe(start_ns + minute * minute_ns, 500)

    forecasts = [
        f.forecast(start_ns + 15 * minute_ns, chat, 0, minute_ns) for f in (running, restarted)
    ]

    assert forecasts[0].ceilings == forecasts[1].ceilings


def test_a_wake_just_above_one_sample_needs_little_more_headroom_than_one_just_below():
    demand = np.interp(np.arange(17_280) / 12, range(1441), np.random.default_rng(0).random(1441))
    spec = spec_of(idle_timeout="0s")

    below, above = (margin_for(demand * 100, demand * 0, ms * 10**6, spec) for ms in (4900, 5100))

    assert below.spread < above.spread < 1.1 * below.spread
