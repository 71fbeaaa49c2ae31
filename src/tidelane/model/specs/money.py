"""What GPUs, CPU and memory cost, and how much a team may spend."""

import re
from decimal import Decimal
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PlainSerializer, PlainValidator, model_validator
from pydantic.json_schema import WithJsonSchema

from tidelane.model.calendar import Period, parse_moment, zone_of
from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Name, Text

MICRO = 10**6


def _parse_micros(value: object) -> int:
    text = f"{value:f}" if isinstance(value, float) else str(value).strip()
    if not re.fullmatch(r"\d{1,12}(\.\d{1,6})?|\.\d{1,6}", text):
        raise ValueError(f"{text[:40]!r} is not an amount. Write a plain number such as 2.50.")
    return int(Decimal(text) * MICRO)


def _written(micros: int) -> int | float:
    return micros // MICRO if micros % MICRO == 0 else micros / MICRO


def _check_zone(name: str) -> str:
    zone_of(name)
    return name


def _check_moment(text: str) -> str:
    parse_moment(text, zone_of("UTC"))
    return text


def _check_url(url: str) -> str:
    if not re.fullmatch(r"https?://[!-~]+", url):
        raise ValueError("it is not a URL. Write it like https://hooks.example.com/budget.")
    return url


Micros = Annotated[
    int,
    PlainValidator(_parse_micros),
    PlainSerializer(_written),
    WithJsonSchema({"type": ["number", "string"], "examples": [2.5]}),
]
Url = Annotated[Text, AfterValidator(_check_url)]
Percent = Annotated[int, Field(ge=1, le=1000, strict=True)]


class PriceSpec(Spec):
    """Of the prices that match, one for a pool wins, then one for a model, then one for a tier."""

    type: Literal["price"] = "price"
    price: Micros | None = None
    """Per GPU-hour."""
    cpu: Micros | None = None
    """Per core-hour."""
    memory: Micros | None = None
    """Per GiB-hour of host memory."""
    pool: Name | None = None
    gpu: Text | None = None
    """A GPU model."""
    tier: Literal["online", "offline"] | None = None
    """What work of this tier pays. A price without a tier is also the cost to the fleet."""
    since: Annotated[Text, AfterValidator(_check_moment)] | None = None
    """A date, or a time with its offset from UTC. The default is when it is applied."""
    currency: Annotated[Text, Field(pattern=r"^[A-Z]{3}$")] | None = None
    """The one currency of the fleet. The default is USD."""

    @model_validator(mode="after")
    def _prices_something(self) -> Self:
        of_hosts = self.cpu is not None or self.memory is not None
        if self.price is None and not of_hosts:
            raise ValueError(
                'it has no amount. Write "price: 2.50", "cpu: 0.04" or "memory: 0.005".'
            )
        if self.gpu and of_hosts:
            raise ValueError(
                "CPU and memory are priced by pool and tier, not by GPU model. "
                'Put "cpu" and "memory" in a price of their own.'
            )
        return self


class BudgetSpec(Spec):
    type: Literal["budget"] = "budget"
    queue: Name | None = None
    """The queue whose work counts, with the queues below it. The default is every queue."""
    user: Name | None = None
    """The user whose work counts. The default is everyone."""
    amount: Micros | None = None
    """The money that may be spent in each period."""
    gpu_hours: Micros | None = None
    """The GPU-hours that may be spent in each period."""
    period: Period = "month"
    timezone: Annotated[Text, AfterValidator(_check_zone)] = "UTC"
    """Where its periods begin at midnight."""
    action: Literal["warn", "stop-renting", "hold", "stop"] = "warn"
    """What follows once it is spent. Each does what those before it do as well."""
    warn_at: tuple[Percent, ...] = (80,)
    """Percentages at which to warn, beside 100."""
    webhook: Url | None = None
    """Gets each warning as JSON."""
    webhook_secret: Name | None = None
    """A secret of whoever applies the budget that holds the webhook's URL."""

    @model_validator(mode="after")
    def _has_one_limit(self) -> Self:
        if (self.amount is None) == (self.gpu_hours is None):
            raise ValueError('it needs one limit. Write "amount: 5000" or "gpu_hours: 100".')
        return self
