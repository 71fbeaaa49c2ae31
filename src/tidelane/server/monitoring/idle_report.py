"""A stretch of the fleet's history as causes of loss."""

import time
from heapq import nlargest

from msgspec.structs import replace

from tidelane.accounting.loss import CAUSES, GpuTime, loss_of
from tidelane.model.idle_report import IdleCause, IdleReport
from tidelane.server.monitoring import service_history
from tidelane.server.monitoring.history import RINGS, USES, Window, with_gaps
from tidelane.server.monitoring.monitor import Monitor
from tidelane.store.history import Period

SERVICES_NAMED = 3
_HOUR_S = 3600
_CHARTED = tuple(name for name in CAUSES if name != "lost_work")


def idle_report(monitor: Monitor, currency: str, window: Window | None) -> IdleReport:
    now_s = time.time()
    window = window or monitor.history.fitting_window(now_s)
    # What an earlier release recorded has no causes.
    periods = [period for period in monitor.history.within(window, now_s) if period.time.capacity]
    total = sum((replace(period.time, lost=period.lost) for period in periods), GpuTime())
    fleet_s = sum(getattr(period, use) for period in periods for use in USES)
    price = sum(period.cost for period in periods) / (fleet_s or 1)
    loss, capacity = loss_of(total), total.capacity
    causes = [
        IdleCause(
            cause=name,
            title=words.title,
            share=(share := getattr(loss, name)),
            gpu_hours=share * capacity / _HOUR_S,
            cost=share * capacity * price if price else None,
            meaning=words.meaning,
            remedy=words.remedy,
            services=_services_with_most(monitor, name, window, now_s) if share else [],
        )
        for name, words in CAUSES.items()
    ]
    # Requests and heartbeats are reported apart, so a short span may seem to be overfull.
    goodput = max(1 - sum(cause.share for cause in causes), 0) if capacity else 0
    serving = min(total.served / (capacity or 1), goodput)
    times, points = with_gaps({p.start_s: p for p in periods}, RINGS[window].step_s, now_s)
    gpus = [period and _gpus_by_cause(period) for period in points]
    return IdleReport(
        window=window,
        gpu_hours=capacity / _HOUR_S,
        goodput=round(goodput, 9),
        serving=round(serving, 9),
        training=round(goodput - serving, 9),
        currency=currency,
        causes=sorted(causes, key=lambda cause: -cause.share),
        times=times,
        series={name: [each[name] if each else None for each in gpus] for name in _CHARTED},
    )


def _gpus_by_cause(period: Period) -> dict[str, float]:
    loss, gpus = loss_of(period.time), period.time.capacity / period.seconds
    return {name: round(getattr(loss, name) * gpus, 2) for name in _CHARTED}


def _services_with_most(monitor: Monitor, cause: str, window: Window, now_s: float) -> list[str]:
    if cause not in ("rounding", "headroom") or window not in service_history.RINGS:
        return []
    sums = monitor.services.sums(cause, window, now_s)
    return [key for key in nlargest(SERVICES_NAMED, sums, key=sums.__getitem__) if sums[key] > 0]
