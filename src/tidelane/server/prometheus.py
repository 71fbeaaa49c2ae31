"""Asking Prometheus for a service's demand. Only the server's own setting says where that is."""

import os
from math import isfinite
from typing import Any

import aiohttp
import msgspec

from tidelane.model.errors import Refused, Unavailable

URL_VARIABLE = "TIDELANE_PROMETHEUS_URL"
TIMEOUT_S = 20
MAX_ANSWER_BYTES = 32 << 20
MAX_POINTS = 10_500
"""Prometheus refuses a range of more than 11,000."""


class _Series(msgspec.Struct):
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []


async def query_now(query: str) -> float | None:
    """The sum of the series that match; None if none does."""
    return next(iter((await _ask("query", query=query)).values()), None)


async def query_range(query: str, from_s: float, to_s: float, step_s: float) -> dict[float, float]:
    from_s = max(from_s, to_s - MAX_POINTS * step_s) // step_s * step_s
    return await _ask("query_range", query=query, start=from_s, end=to_s, step=step_s)


async def _ask(endpoint: str, **fields: object) -> dict[float, float]:
    if not (url := os.environ.get(URL_VARIABLE)):
        raise Refused(f"the server knows no Prometheus. Start it with {URL_VARIABLE} set.")
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as session,
            session.post(f"{url.rstrip('/')}/api/v1/{endpoint}", data=fields) as response,
        ):
            body = bytearray()
            async for piece in response.content.iter_any():
                if len(body := body + piece) > MAX_ANSWER_BYTES:
                    raise Refused('the query matches too many series. Wrap it in "sum(...)".')
        return _summed(msgspec.json.decode(body, type=dict[str, Any]))
    except (aiohttp.ClientError, TimeoutError, ValueError, KeyError, msgspec.MsgspecError) as error:
        # The URL may hold a password, so the error's own text is not repeated.
        raise Unavailable(f"{URL_VARIABLE} gives no answer ({type(error).__name__}).") from None


def _summed(answer: dict[str, Any]) -> dict[float, float]:
    if answer["status"] != "success":
        raise Refused(f"Prometheus refused the query: {answer['error']}")
    result = answer["data"]["result"]
    if answer["data"]["resultType"] == "scalar":
        result = [{"value": result}]
    points: dict[float, float] = {}
    for series in msgspec.convert(result, list[_Series]):
        for time_s, text in [series.value] if series.value else series.values:
            if isfinite(value := float(text)):
                points[time_s] = points.get(time_s, 0) + min(max(value, 0), 1e15)
    return dict(sorted(points.items()))
