"""Statements, prices and budgets. Everyone who may sign in sees the same figures."""

import asyncio
import re
import time
from dataclasses import replace
from datetime import tzinfo
from typing import Annotated, Literal, cast, get_args

import msgspec
from fastapi import APIRouter, Query, Response

from tidelane.accounting.budgets import with_queues_below
from tidelane.accounting.exports import FOCUS_DIMENSIONS, focus_csv, plain_csv
from tidelane.accounting.statements import CostQuery, statement
from tidelane.accounting.timesheet import Account
from tidelane.model.calendar import Period, parse_moment, period_around, zone_of
from tidelane.model.errors import Problem, Refused, suggestion
from tidelane.model.specs.money import MICRO
from tidelane.model.team_views import BudgetView, PriceView, Statement, TokenLine
from tidelane.model.units import NEVER, SECOND
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Server
from tidelane.store.cluster_id import cluster_id
from tidelane.store.token_usage import usage_between

router = APIRouter(prefix="/api/v1", tags=["accounting"])

_TOKEN_DIMENSIONS = ("key", "user", "service", "model")
_DAYS = {"today": "day", "yesterday": "last-day"}
_WRITTEN: dict[int, Period] = {4: "year", 7: "month", 10: "day"}


@router.get("/reports/cost", response_model=Statement)
async def cost(
    server: Server,
    _: Viewer,
    by: Annotated[list[str] | None, Query(max_length=16)] = None,
    period: str | None = None,
    start: str | None = None,
    end: str | None = None,
    every: Period | None = None,
    timezone: str = "UTC",
    queue: str | None = None,
    user: str | None = None,
    format: Literal["json", "csv", "focus"] = "json",
) -> Response:
    """What GPUs, CPU and memory cost. The default is this month so far, by queue.

    `by` takes queue, user, pool, model, tier, resource, workload, labels and label:KEY. `period`
    is a year, a month or a day such as 2026-03, a quarter such as 2026-Q1, or today, yesterday,
    month, last-month and so on. `queue` takes in the queues below it.
    """
    books = server.billing.snapshot()
    try:
        zone = zone_of(timezone)
        start_ns, end_ns = _span(period, start, end, books.now_ns, zone)
    except ValueError as error:
        raise Refused(str(error)) from None
    dimensions = tuple(dict.fromkeys(d for given in by or ["queue"] for d in given.split(",")))
    if format == "focus":
        dimensions, every = FOCUS_DIMENSIONS, "month" if every == "month" else "day"

    queues = with_queues_below(server.state, queue) if queue else None

    def chosen(account: Account) -> bool:
        return (queues is None or account.queue in queues) and user in (None, account.user)

    inquiry = CostQuery(
        start_ns, end_ns, dimensions, every, zone, chosen if queue or user else None
    )
    account = cluster_id(server.database) if format == "focus" else ""

    def written() -> Response:
        result = statement(books.sheet(start_ns, end_ns), books.prices, inquiry)
        if format == "json":
            split = ("service", "key", "user")
            tokens = usage_between(server.database, start_ns, end_ns, split, user, queues)
            result = replace(result, tokens=tokens)
            return Response(msgspec.json.encode(result), media_type="application/json")
        text = focus_csv(result, account) if format == "focus" else plain_csv(result)
        return Response(text, media_type="text/csv")

    return await asyncio.to_thread(written)


@router.get("/reports/tokens")
async def tokens_used(
    server: Server,
    _: Viewer,
    by: Annotated[list[str] | None, Query(max_length=16)] = None,
    period: str | None = None,
    start: str | None = None,
    end: str | None = None,
    timezone: str = "UTC",
) -> list[TokenLine]:
    """The tokens that callers used. The default is this month so far, by service.

    `by` takes key, user, service and model. Periods are written as for the cost.
    """
    try:
        start_ns, end_ns = _span(period, start, end, time.time_ns(), zone_of(timezone))
    except ValueError as error:
        raise Refused(str(error)) from None
    wanted = {dimension for given in by or ["service"] for dimension in given.split(",")}
    for unknown in sorted(wanted.difference(_TOKEN_DIMENSIONS)):
        hint = suggestion(unknown, _TOKEN_DIMENSIONS)
        raise Refused(Problem(f'tokens cannot be split by "{unknown}". {hint}', "by"))
    if "key" in wanted:
        wanted.add("user")  # Two users may each have a key of one name.
    split = [dimension for dimension in _TOKEN_DIMENSIONS if dimension in wanted]
    return await asyncio.to_thread(usage_between, server.database, start_ns, end_ns, split)


@router.get("/prices")
async def prices(server: Server, _: Viewer) -> list[PriceView]:
    """Every price that is or has been in force, oldest first."""
    history = sorted(server.billing.snapshot().prices.history, key=lambda p: p.since_ns)
    return [
        PriceView(
            price.source,
            price.pool,
            price.model,
            price.tier,
            _amount(price.micros),
            price.since_ns / SECOND,
            None if price.until_ns == NEVER else price.until_ns / SECOND,
            _amount(price.cpu),
            _amount(price.memory),
        )
        for price in history
    ]


@router.get("/budgets")
async def budgets(server: Server, _: Viewer) -> list[BudgetView]:
    return await server.budgets.current_views()


def _amount(micros: int | None) -> float | None:
    return None if micros is None else micros / MICRO


def _span(
    period: str | None, start: str | None, end: str | None, now_ns: int, zone: tzinfo
) -> tuple[int, int]:
    if period and (start or end):
        raise Refused(Problem("it does not go with a start or an end. Give one form.", "period"))
    if not (start or end):
        return _named_span((period or "month").lower(), now_ns, zone)
    end_ns = parse_moment(end, zone) if end else period_around(now_ns, "day", zone)[1]
    start_ns = parse_moment(start, zone) if start else period_around(end_ns - 1, "month", zone)[0]
    if start_ns >= end_ns:
        raise Refused(Problem("it is not before the end, which is left out of a period.", "start"))
    return start_ns, end_ns


def _named_span(name: str, now_ns: int, zone: tzinfo) -> tuple[int, int]:
    name = _DAYS.get(name, name)
    if (unit := name.removeprefix("last-")) in get_args(Period):
        span = period_around(now_ns, cast(Period, unit), zone)
        return span if unit == name else period_around(span[0] - 1, cast(Period, unit), zone)
    if quarter := re.fullmatch(r"(\d{4})-?q([1-4])", name):
        first_month = f"{quarter[1]}-{int(quarter[2]) * 3 - 2:02}"
        return period_around(parse_moment(first_month, zone), "quarter", zone)
    if not re.fullmatch(r"\d{4}(-\d\d){0,2}", name):
        raise ValueError(
            f"{name[:40]!r} is not a period. Write 2026-03, 2026-Q1, today, week or last-month."
        )
    return period_around(parse_moment(f"{name}-01-01"[:10], zone), _WRITTEN[len(name)], zone)
