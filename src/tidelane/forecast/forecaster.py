"""One service's demand history, and the forecasts made from it. Server and simulator share it."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from tidelane.forecast.calendar import booked_windows
from tidelane.forecast.margins import margin_for
from tidelane.forecast.seasonal import Fits, Seasons
from tidelane.forecast.track import Floats, Track
from tidelane.model.forecasts import SAMPLE_NS, Forecast, Margin, Window
from tidelane.model.records import Workload
from tidelane.model.specs.workloads import ServiceSpec
from tidelane.model.units import DAY, HOUR, MINUTE, SECOND

STEP_NS = 5 * MINUTE
PER_DAY = DAY // STEP_NS
KEPT_NS = 35 * DAY
RENEWED_NS = 15 * MINUTE
NEW_NODE_NS = 10 * MINUTE
"""Predictions reach at least this far beyond their renewal."""
RECORDS_NS = 7 * DAY
"""How long a peak or a steep rise is remembered as one that may come again."""
MAX_LEAD_NS = 120 * MINUTE
MARGINS_KEPT_NS = HOUR
FITS_KEPT_NS = 4 * HOUR
MAX_UNSEEN = 1 / 12
"""Margins and fits are made again sooner, once so much of the history has come after them."""


class Forecaster:
    """History is in concurrent requests, so that it outlives a change of `concurrency`."""

    def __init__(self, epoch_ns: int = 0) -> None:
        """`epoch_ns` is the time since 1970 at which the core's clock reads 0."""
        self.samples = Track(SAMPLE_NS, DAY)
        self.peaks = Track(STEP_NS, KEPT_NS)
        self.rises = Track(STEP_NS, RECORDS_NS)
        self.tracks = {"samples": self.samples, "peaks": self.peaks, "rises": self.rises}
        """What must outlive a restart."""
        self.due_ns = 0
        self._floors = Track(STEP_NS, 2 * DAY)
        self._epoch_ns = epoch_ns
        self._fits, self._fits_until_ns = Fits(), 0
        self._expected: dict[int, tuple[float, float]] = {}
        """By slot, the floor and the peak as last predicted."""
        self._margins, self._margins_until_ns = (Margin(), Margin()), 0
        self._margins_for: tuple[ServiceSpec, tuple[int, ...]] | None = None

    def observe(self, now_ns: int, requests: float) -> None:
        self.samples.raise_to(now_ns, requests)
        self.peaks.raise_to(now_ns, requests)

    def seed(self, now_ns: int, times_s: Sequence[float], requests: Sequence[float]) -> None:
        """Points in order of time, with lines between them except across long gaps."""
        times = np.array(times_s)
        max_gap_s = 3 * np.median(np.diff(times)) if len(times) > 1 else 0
        for track in (self.samples, self.peaks):
            step_s, last = track.step_ns / SECOND, now_ns // track.step_ns
            slots = np.arange(last - track.length + 1, last + 1)
            values = np.interp(slots * step_s, times, requests, left=np.nan, right=np.nan)
            following = np.searchsorted(times, slots * step_s).clip(0, len(times) - 1)
            values[times[following] - times[following - 1] > max_gap_s] = np.nan
            places = (times // step_s).astype(int) - slots[0]
            inside = (places >= 0) & (places < len(slots))
            np.fmax.at(values, places[inside], np.array(requests)[inside])
            track.write(int(slots[0]), values)
        self.due_ns = self._fits_until_ns = self._margins_until_ns = 0

    def forecast(self, now_ns: int, service: Workload, wake_ns: int, start_ns: int) -> Forecast:
        """`wake_ns` and `start_ns` are the times from ordering a replica to its being ready."""
        spec, slot = service.service, now_ns // STEP_NS
        self.due_ns = (now_ns // RENEWED_NS + 1) * RENEWED_NS
        booked = tuple(
            Window(w.from_ns - self._epoch_ns, w.until_ns - self._epoch_ns, w.replicas)
            for w in booked_windows(spec.schedule, now_ns + self._epoch_ns)
        )
        peaks = self.peaks.before(now_ns) / spec.concurrency
        if not len(peaks) or spec.replicas.min == spec.replicas.max:
            return Forecast(service.id, booked=booked)

        reach_ns = RENEWED_NS + min(max(start_ns, NEW_NODE_NS), MAX_LEAD_NS)
        fresh_ns = int(len(peaks) * STEP_NS * MAX_UNSEEN)
        if now_ns >= self._fits_until_ns or self._is_surprise(slot - 1, peaks[-1]):
            self._fits, self._fits_until_ns = Fits(), now_ns + min(fresh_ns, FITS_KEPT_NS)
        seasons = Seasons(peaks, PER_DAY, self._fits)
        ahead = [seasons.predict(steps + 1) for steps in range(reach_ns // STEP_NS + 1)]
        uncertainty = max(seasons.upper(len(ahead)) - ahead[-1].expected, 0)
        # Only rises become floors. What is already there speaks for itself, and may fall.
        last = np.nan_to_num(peaks[-1])
        floors = np.array([p.lower if p.following and p.lower > last else 0 for p in ahead])
        self._floors.write(slot, floors * spec.concurrency)
        self._expected = {slot + n: (floors[n], each.expected) for n, each in enumerate(ahead)}

        leads_ns = (wake_ns if spec.offload != "none" else 0, start_ns)
        inputs = spec, tuple(ns // SECOND for ns in leads_ns)
        if now_ns >= self._margins_until_ns or inputs != self._margins_for:
            self._margins, self._margins_for = self._find_margins(now_ns, spec, *leads_ns), inputs
            self._margins_until_ns = now_ns + min(fresh_ns, MARGINS_KEPT_NS)
        wake, start = self._margins
        self.rises.raise_to(now_ns, start.steepest * spec.concurrency)
        steepest = np.nanmax(self.rises.before(now_ns + STEP_NS)) / spec.concurrency
        highest = np.nanmax(peaks[-RECORDS_NS // STEP_NS :], initial=0)
        return Forecast(
            service.id,
            wake,
            start,
            _windows(slot, floors.tolist()),
            booked,
            _windows(slot, [prediction.expected + uncertainty for prediction in ahead]),
            round(float(highest + steepest), 3),
        )

    def _is_surprise(self, slot: int, peak: float) -> bool:
        """Off by over a replica and by over half, or short of a rise that took another replica."""
        floor, expected = self._expected.get(slot, (0, peak))
        is_far_off = abs(peak - expected) > max(expected / 2, 1)
        return bool(is_far_off or ceil(floor) > np.ceil(peak))

    def _find_margins(
        self, now_ns: int, spec: ServiceSpec, wake_ns: int, start_ns: int
    ) -> tuple[Margin, Margin]:
        demand = self.samples.before(now_ns) / spec.concurrency
        known = self._floors_at_samples(now_ns, len(demand)) / spec.concurrency
        return margin_for(demand, known, wake_ns, spec), margin_for(demand, known, start_ns, spec)

    def _floors_at_samples(self, now_ns: int, count: int) -> Floats:
        slots = (now_ns // SAMPLE_NS - count + np.arange(count)) // (STEP_NS // SAMPLE_NS)
        first = now_ns // STEP_NS - PER_DAY - 1
        return self._floors.read(first, PER_DAY + 2)[slots - first]


def _windows(first: int, levels: list[float]) -> tuple[Window, ...]:
    return tuple(
        Window(slot * STEP_NS, (slot + 1) * STEP_NS, round(level, 3))
        for slot, level in enumerate(levels, first)
        if level
    )
