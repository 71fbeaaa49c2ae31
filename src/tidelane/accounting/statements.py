"""A timesheet and prices into lines that add up to the fleet's cost."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from functools import cache
from math import lcm
from typing import NamedTuple

import msgspec
import numpy as np

from tidelane.accounting.prices import Prices
from tidelane.accounting.timesheet import Account, Resource, Timesheet
from tidelane.model.calendar import Period, format_moment, period_edges
from tidelane.model.errors import Problem, Refused, suggestion
from tidelane.model.specs.money import MICRO
from tidelane.model.team_views import CostLine, Statement
from tidelane.model.units import GIB, HOUR, WHOLE_GPU

_PARTS = lcm(WHOLE_GPU, GIB)
_SCALES = {"gpu": _PARTS // WHOLE_GPU, "cpu": _PARTS // 1000, "memory": _PARTS // GIB}
UNIT_HOUR = _PARTS * HOUR
"""An hour of a GPU, a core or a GiB, so fine that a nanosecond of any amount is a whole number.

A cost is a time in this unit times a price in micros.
"""
DIMENSIONS = ("queue", "user", "pool", "model", "tier", "resource", "workload", "labels")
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
    time: Counter[Resource] = field(default_factory=Counter)
    cost: int = 0

    def add(self, resource: Resource, time: int, price: int) -> None:
        self.time[resource] += time
        self.cost += time * price

    def hours(self, resource: Resource) -> float:
        return round(self.time[resource] / UNIT_HOUR, 9)


def tally(
    sheet: Timesheet, prices: Prices, query: CostQuery, periods: Sequence[int]
) -> tuple[dict[Key, Amounts], int]:
    """The exact amounts of each line, and the fleet's GPU time for which there is no price."""
    readers = list(map(_reader, query.by))
    classes: dict[tuple[Account, str, tuple[str, ...], tuple[str, ...]] | None, int] = {None: 0}
    codes = []
    for account in sheet.accounts:
        held = account.of_fleet
        groups = (tuple(read(whose) for read in readers) for whose in (account, held))
        wanted = query.only is None or (account.user and query.only(account))
        kind = (held, account.tier, next(groups), next(groups)) if wanted else None
        codes.append(classes.setdefault(kind, len(classes)))
    names, named = sheet.workloads if "workload" in query.by else ([""], 0)
    edges = sorted({*periods, *prices.changes(periods[0], periods[-1])})
    sums = sheet.sums(np.array(codes, np.int64)[sheet.rows["account"]] * len(names) + named, edges)

    lines: dict[Key, Amounts] = defaultdict(Amounts)
    kinds, unpriced = list(classes), 0
    price_at, counts = cache(prices.at), cache(prices.counts)
    for code, span, amount in zip(sums.classes, sums.spans, sums.amounts, strict=True):
        kind, at_ns = kinds[code // len(names)], edges[span]
        if kind is None or not counts(at_ns, kind[0]):
            continue
        held, tier, group, fleet_group = kind
        period, cost = bisect_right(periods, at_ns) - 1, price_at(at_ns, held)
        time, idle = amount * _SCALES[held.resource], lines[Key(period, "idle", fleet_group)]
        idle.add(held.resource, -time if tier else time, cost or 0)
        if not tier:
            unpriced += time if cost is None and held.resource == "gpu" else 0
            continue
        if name := names[code % len(names)]:
            place = query.by.index("workload")
            group = (*group[:place], name, *group[place + 1 :])
        price = price_at(at_ns, held, tier) or 0
        lines[Key(period, "usage", group)].add(held.resource, time, price)
        if price != (cost or 0):
            lines[Key(period, "tier", fleet_group)].cost += time * ((cost or 0) - price)
    return {k: v for k, v in lines.items() if k.kind == "usage" or not query.only}, unpriced


def statement(sheet: Timesheet, prices: Prices, query: CostQuery) -> Statement:
    periods = period_edges(query.start_ns, query.end_ns, query.every, query.zone)
    if len(periods) > MAX_PERIODS:
        raise Refused(f"that is above the limit of {MAX_PERIODS} periods. Ask for longer ones.")
    amounts, unpriced = tally(sheet, prices, query, periods)
    keys = [k for k, a in amounts.items() if any(a.time.values()) or a.cost or k.kind == "idle"]
    keys.sort(key=lambda key: (key.period, _KINDS.index(key.kind), -amounts[key].cost, key.group))
    moments = [format_moment(at_ns, query.zone) for at_ns in periods]
    lines = [
        CostLine(
            key.kind,
            dict(zip(query.by, key.group, strict=True)),
            moments[key.period],
            moments[key.period + 1],
            amounts[key].hours("gpu"),
            micros / MICRO,
            micros,
            amounts[key].hours("cpu"),
            amounts[key].hours("memory"),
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
        unpriced_gpu_hours=round(unpriced / UNIT_HOUR, 9),
        tier_difference=tiers / MICRO,
    )


def _in_micros(costs: list[int]) -> list[int]:
    """Each is rounded up or down so that together they make their rounded sum."""
    micros = [cost // UNIT_HOUR for cost in costs]
    spare = (sum(costs) + UNIT_HOUR // 2) // UNIT_HOUR - sum(micros)
    for index in sorted(range(len(costs)), key=lambda i: -(costs[i] % UNIT_HOUR))[:spare]:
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
