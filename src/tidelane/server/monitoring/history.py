"""The tide: every sample goes into six rings of periods, from seconds to days."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import dropwhile
from typing import Literal, NamedTuple, TypeVar

from sqlalchemy import Engine

from tidelane.model.overview import RUNGS, GpuUse, HandOver, RungTotal, Tide
from tidelane.store.history import Period, load_periods, save_periods
from tidelane.store.service_history import ServicePeriod

Window = Literal["5m", "1h", "24h", "7d", "30d", "1y"]
P = TypeVar("P", Period, ServicePeriod)
USES = tuple(GpuUse.__dataclass_fields__)


class Ring(NamedTuple):
    step_s: int
    length: int

    @property
    def span_s(self) -> int:
        return self.step_s * self.length


RINGS: dict[Window, Ring] = {
    "5m": Ring(1, 300),
    "1h": Ring(10, 360),
    "24h": Ring(300, 288),
    "7d": Ring(1800, 336),
    "30d": Ring(7200, 360),
    "1y": Ring(86_400, 365),
}
_HOUR_S = 3600


class History:
    def __init__(self, database: Engine) -> None:
        self._database = database
        self._periods = {
            window: deque(load_periods(database, ring.step_s), ring.length)
            for window, ring in RINGS.items()
        }
        self._unsaved_since_s: float | None = None

    def add(self, now_s: float, sample: Period) -> None:
        for window, ring in RINGS.items():
            periods, start_s = self._periods[window], int(now_s) // ring.step_s * ring.step_s
            # After the clock is set back, samples go into the last period until it catches up.
            if not periods or periods[-1].start_s < start_s:
                periods.append(Period(start_s))
            periods[-1].add(sample)
        self._unsaved_since_s = min(self._unsaved_since_s or now_s, now_s)

    def save(self, handovers: Sequence[HandOver] = ()) -> None:
        if (since_s := self._unsaved_since_s) is not None:
            tails = [
                (step_s, periods[0].start_s, [p for p in periods if p.start_s + step_s > since_s])
                for (step_s, _), periods in zip(RINGS.values(), self._periods.values(), strict=True)
            ]
            save_periods(self._database, tails, handovers)
            self._unsaved_since_s = None

    def fitting_window(self, now_s: float) -> Window:
        """The shortest that holds all that there is, up to a day."""
        periods = self._periods["24h"]
        age_s = sum(p.seconds for p in periods if p.start_s > now_s - RINGS["24h"].span_s)
        short: tuple[Window, ...] = ("5m", "1h")
        return next((window for window in short if age_s <= RINGS[window].span_s), "24h")

    def tide(
        self, window: Window, now_s: float, currency: str, ahead: Sequence[tuple[float, float]]
    ) -> Tide:
        periods = self.within(window, now_s)
        total = Period()
        for period in periods:
            total.add(period)
        # A quiet hour does not make a reservation smaller, so look back at least a week.
        reserved = max(p.peak for p in (total, *self.within("7d", now_s)))
        reclaimed_s = max(sum(_lent_s(period, reserved) for period in periods) - total.lost, 0)
        fleet_s = sum(getattr(total, use) for use in USES)
        times, series = _series(periods, RINGS[window].step_s, now_s)
        return Tide(
            window=window,
            step_seconds=RINGS[window].step_s,
            times=times,
            series=series,
            gpu_hours=GpuUse(*(getattr(total, use) / _HOUR_S for use in USES)),
            reserved_gpus=reserved,
            reclaimed_gpu_hours=reclaimed_s / _HOUR_S,
            reclaimed_value=reclaimed_s * total.cost / fleet_s if total.cost and fleet_s else None,
            currency=currency,
            lost_gpu_hours=total.lost / _HOUR_S,
            requests=total.requests,
            failed_requests=total.failures,
            handovers={rung: _rung_total(total, rung) for rung in RUNGS},
            ahead=list(ahead),
        )

    def within(self, window: Window, now_s: float) -> list[Period]:
        return [p for p in self._periods[window] if p.start_s > now_s - RINGS[window].span_s]


def _lent_s(period: Period, reserved: float) -> float:
    """Training beyond what the GPUs outside the reservation could have done."""
    usable_s = period.serving + period.training + period.held + period.idle
    return max(period.training - max(usable_s - reserved * period.seconds, 0), 0)


def _rung_total(total: Period, rung: str) -> RungTotal:
    count = getattr(total, rung)
    return RungTotal(count, getattr(total, f"{rung}_s") / count if count else None)


def with_gaps(
    periods: Mapping[int, P], step_s: int, now_s: float
) -> tuple[list[float], list[P | None]]:
    """The points of a chart, from periods by their start. None is where no server ran."""
    times: list[float] = []
    points: list[P | None] = []
    for start_s, period in periods.items():
        # A large fleet is sampled less often than the shortest step, which is no gap.
        if times and start_s - times[-1] > 2 * max(step_s, period.seconds):
            times.append(times[-1] + step_s)
            points.append(None)
        times.append(min(start_s + step_s / 2, now_s))
        points.append(period)
    return times, points


def _series(
    periods: list[Period], step_s: int, now_s: float
) -> tuple[list[float], dict[str, list[float | None]]]:
    with_gpus = dropwhile(lambda p: not any(getattr(p, use) for use in USES), periods)
    times, points = with_gaps({p.start_s: p for p in with_gpus}, step_s, now_s)
    return times, {
        name: [round(getattr(p, name) / p.seconds, 2) if p else None for p in points]
        for name in (*USES, "demand", "forecast")
    }
