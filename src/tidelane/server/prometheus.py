"""Asking Prometheus for a service's demand. Only the server's own setting says where that is."""

import logging
import os
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec

from tidelane.host.listening import trusting
from tidelane.host.outbound import session_for
from tidelane.model.errors import Refused, Unavailable

log = logging.getLogger(__name__)

URL_VARIABLE = "TIDELANE_PROMETHEUS_URL"
TOKEN_VARIABLE = "TIDELANE_PROMETHEUS_TOKEN_FILE"
TENANT_VARIABLE = "TIDELANE_PROMETHEUS_TENANT"
CA_VARIABLE = "TIDELANE_PROMETHEUS_CA_FILE"
TIMEOUT_S = 20
MAX_ANSWER_BYTES = 32 << 20
MAX_POINTS = 10_500
"""Prometheus refuses a range of more than 11,000."""


class _Series(msgspec.Struct):
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []


class Sample(NamedTuple):
    value: float | None
    """The sum of the series that match; None if none does."""
    warning: str
    """Set if some of the data was out of reach, so that the value may be too low."""


async def query_now(query: str) -> Sample:
    points, warning = await _ask("query", query=query)
    return Sample(next(iter(points.values()), None), warning)


async def query_range(query: str, from_s: float, to_s: float, step_s: float) -> dict[float, float]:
    from_s = max(from_s, to_s - MAX_POINTS * step_s) // step_s * step_s
    points, warning = await _ask("query_range", query=query, start=from_s, end=to_s, step=step_s)
    if warning:
        log.warning("the history of %s: %s", query, warning)
    return points


async def _ask(endpoint: str, **fields: object) -> tuple[dict[float, float], str]:
    if not (url := os.environ.get(URL_VARIABLE)):
        raise Refused(f"the server knows no Prometheus. Start it with {URL_VARIABLE} set.")
    ca_file = os.environ.get(CA_VARIABLE)
    try:
        async with (
            session_for(url, TIMEOUT_S) as session,
            session.post(
                f"{url.rstrip('/')}/api/v1/{endpoint}",
                data=fields,
                headers=_headers(),
                ssl=trusting(ca_file) if ca_file else True,
            ) as response,
        ):
            if response.status in (401, 403):
                raise Refused(
                    f"Prometheus refused the login with HTTP status {response.status}. "
                    f"Check {TOKEN_VARIABLE} and {TENANT_VARIABLE} on the server."
                )
            if not (response.ok or response.content_type == "application/json"):
                raise Unavailable(f"{URL_VARIABLE} answers with HTTP status {response.status}.")
            body = bytearray()
            async for piece in response.content.iter_any():
                if len(body := body + piece) > MAX_ANSWER_BYTES:
                    raise Refused('the query matches too many series. Wrap it in "sum(...)".')
        answer = msgspec.json.decode(body, type=dict[str, Any])
        return _summed(answer), _missing_data(answer)
    except aiohttp.ClientConnectorCertificateError:
        raise Refused(f"Prometheus's certificate is not trusted. Set {CA_VARIABLE}.") from None
    except (aiohttp.ClientError, TimeoutError, ValueError, KeyError, msgspec.MsgspecError) as error:
        # The URL may hold a password, so the error's own text is not repeated.
        raise Unavailable(f"{URL_VARIABLE} gives no answer ({type(error).__name__}).") from None


def _headers() -> dict[str, str]:
    headers = {}
    if path := os.environ.get(TOKEN_VARIABLE):
        try:  # It is read each time, since a service account's token rotates.
            headers["Authorization"] = f"Bearer {Path(path).read_text().strip()}"
        except OSError as error:
            raise Refused(f"{TOKEN_VARIABLE}: cannot read {path}: {error.strerror}.") from None
    if tenant := os.environ.get(TENANT_VARIABLE):
        headers["X-Scope-OrgID"] = tenant
    return headers


def _missing_data(answer: dict[str, Any]) -> str:
    """Remarks on the query itself come as warnings too, and begin with "PromQL"."""
    causes = [str(w) for w in answer.get("warnings") or () if not str(w).startswith("PromQL")]
    return f"Prometheus gave a partial answer: {causes[0][:200]}" if causes else ""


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
