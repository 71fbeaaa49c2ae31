"""A timesheet and prices into lines that add up to the fleet's cost."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np

from tidelane.accounting.prices import Prices
from tidelane.accounting.timesheet import Account, Timesheet
from tidelane.model.calendar import Period, format_moment, period_edges
from tidelane.model.errors import Problem, Refused, suggestion
from tidelane.model.specs.money import MICRO
from tidelane.model.team_views import CostLine, Statement
from tidelane.model.units import HOUR, WHOLE_GPU

GPU_HOUR = WHOLE_GPU * HOUR
"""In milli-GPU-nanoseconds. A cost is that unit times a price in micros."""
DIMENSIONS = ("queue", "user", "pool", "model", "tier", "workload", "labels")
MAX_PERIODS = 4000
_KINDS = ("usage", "idle", "tier")


@dataclass(frozen=True)
class CostQuery:
    start_ns: int
    end_ns: int
    by: tuple[str, ...] = ("queue",)
    every: Period | None = None
    zone: tzinfo = UTC
    only: Callable[[Account], bool] | None = None
    """Chooses whose work to show. Such a statement has no idle line."""


class Key(NamedTuple):
    period: int
    kind: str
    group: tuple[str, ...]


@dataclass(slots=True)
class Amounts:
    time: int = 0
    cost: int = 0


def tally(
    sheet: Timesheet, prices: Prices, query: CostQuery, periods: Sequence[int]
) -> tuple[dict[Key, Amounts], int]:
    """The exact amounts of each line, and the fleet's time for which there is no price."""
    readers = list(map(_reader, query.by))
    classes: dict[tuple[Account, str, tuple[str, ...], tuple[str, ...]] | None, int] = {None: 0}
    codes = []
    for account in sheet.accounts:
        gpus = Account(account.pool, account.model, account.quoted)
        groups = (tuple(read(whose) for read in readers) for whose in (account, gpus))
        wanted = query.only is None or (account.user and query.only(account))
        kind = (gpus, account.tier, next(groups), next(groups)) if wanted else None
        codes.append(classes.setdefault(kind, len(classes)))
    names, named = sheet.workloads if "workload" in query.by else ([""], 0)
    edges = sorted({*periods, *prices.changes(periods[0], periods[-1])})
    sums = sheet.sums(np.array(codes, np.int64)[sheet.rows["account"]] * len(names) + named, edges)

    lines: dict[Key, Amounts] = defaultdict(Amounts)
    kinds, price_at, unpriced = list(classes), cache(prices.at), 0
    for code, span, time in zip(sums.classes, sums.spans, sums.amounts, strict=True):
        if (kind := kinds[code // len(names)]) is None:
            continue
        (gpus, tier, group, gpu_group), at_ns = kind, edges[span]
        period, cost = bisect_right(periods, at_ns) - 1, price_at(at_ns, gpus)
        idle = lines[Key(period, "idle", gpu_group)]
        idle.time += -time if tier else time
        idle.cost += (-time if tier else time) * (cost or 0)
        if not tier:
            unpriced += time if cost is None else 0
            continue
        if name := names[code % len(names)]:
            place = query.by.index("workload")
            group = (*group[:place], name, *group[place + 1 :])
        price, used = price_at(at_ns, gpus, tier) or 0, lines[Key(period, "usage", group)]
        used.time += time
        used.cost += time * price
        if price != (cost or 0):
            lines[Key(period, "tier", gpu_group)].cost += time * ((cost or 0) - price)
    return {k: v for k, v in lines.items() if k.kind == "usage" or not query.only}, unpriced


def statement(sheet: Timesheet, prices: Prices, query: CostQuery) -> Statement:
    periods = period_edges(query.start_ns, query.end_ns, query.every, query.zone)
    if len(periods) > MAX_PERIODS:
        raise Refused(f"that is above the limit of {MAX_PERIODS} periods. Ask for longer ones.")
    amounts, unpriced = tally(sheet, prices, query, periods)
    keys = [key for key, each in amounts.items() if each.time or each.cost or key.kind == "idle"]
    keys.sort(key=lambda key: (key.period, _KINDS.index(key.kind), -amounts[key].cost, key.group))
    moments = [format_moment(at_ns, query.zone) for at_ns in periods]
    lines = [
        CostLine(
            key.kind,
            dict(zip(query.by, key.group, strict=True)),
            moments[key.period],
            moments[key.period + 1],
            round(amounts[key].time / GPU_HOUR, 9),
            micros / MICRO,
            micros,
        )
        for key, micros in zip(keys, _in_micros([amounts[key].cost for key in keys]), strict=True)
    ]
    billed, idle, tiers = (sum(n.cost_micros for n in lines if n.kind == k) for k in _KINDS)
    return Statement(
        start=moments[0],
        end=moments[-1],
        timezone=str(query.zone),
        currency=prices.currency,
        by=list(query.by),
        lines=lines,
        billed=billed / MICRO,
        idle=idle / MICRO,
        total=(billed + idle + tiers) / MICRO,
        unpriced_gpu_hours=round(unpriced / GPU_HOUR, 9),
    )


def _in_micros(costs: list[int]) -> list[int]:
    """Each is rounded up or down so that together they make their rounded sum."""
    micros = [cost // GPU_HOUR for cost in costs]
    spare = (sum(costs) + GPU_HOUR // 2) // GPU_HOUR - sum(micros)
    for index in sorted(range(len(costs)), key=lambda i: -(costs[i] % GPU_HOUR))[:spare]:
        micros[index] += 1
    return micros


def _reader(dimension: str) -> Callable[[Account], str]:
    if dimension.startswith("label:"):
        return lambda account: dict(account.labels).get(dimension.removeprefix("label:"), "")
    if dimension == "labels":
        return lambda a: msgspec.json.encode(dict(a.labels)).decode() if a.labels else ""
    if dimension in DIMENSIONS:
        return lambda account: getattr(account, dimension, "")
    hint = suggestion(dimension, [*DIMENSIONS, "label:KEY"])
    raise Refused(Problem(f'cost cannot be split by "{dimension}". {hint}', "by"))
