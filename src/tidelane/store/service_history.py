"""What each service did, summed over periods. Each length of period keeps a fixed number."""

from collections.abc import Iterable

import msgspec
from sqlalchemy import Engine, delete, insert, select

from tidelane.store.schema import service_history


class ServicePeriod(msgspec.Struct, omit_defaults=True, gc=False):
    """Sums, so that periods add up exactly. They are stored, so a new field needs a default."""

    seconds: float = 0
    requests: int = 0
    failures: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    first_tokens: dict[int, float] = {}
    """How many answers began after each time, by the number of its bucket."""
    late: float = 0
    """How many of them took longer than the objective of that time."""
    # Replica-seconds:
    load: float = 0
    awake: float = 0
    asleep: float = 0
    # GPU-seconds:
    occupied: float = 0
    rounding: float = 0
    headroom: float = 0
    peak: float = 0
    """The most GPUs that its replicas booked at once."""

    def add(self, other: "ServicePeriod") -> None:
        self.peak = max(self.peak, other.peak)
        for bucket, count in other.first_tokens.items():
            self.first_tokens[bucket] = self.first_tokens.get(bucket, 0) + count
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))


_SUMS = tuple(f for f in ServicePeriod.__struct_fields__ if f not in ("first_tokens", "peak"))

Services = dict[str, ServicePeriod]
"""By `owner/name`, so that a service that is cancelled and applied again keeps its history."""


def load_service_periods(database: Engine, step_s: int) -> dict[int, Services]:
    """By their start, oldest first."""
    columns = service_history.c
    query = select(columns.start_s, columns.services).where(columns.step_s == step_s)
    with database.connect() as connection:
        rows = connection.execute(query.order_by(columns.start_s)).all()
    return {start_s: msgspec.msgpack.decode(stored, type=Services) for start_s, stored in rows}


def save_service_periods(
    database: Engine, tails: Iterable[tuple[int, int, dict[int, Services]]]
) -> None:
    """For each step: drop what began before a time, and write its latest periods anew."""
    columns = service_history.c
    with database.begin() as connection:
        for step_s, oldest_s, periods in tails:
            outdated = (columns.start_s < oldest_s) | (columns.start_s >= min(periods))
            connection.execute(delete(service_history).where(columns.step_s == step_s, outdated))
            rows = [
                {"step_s": step_s, "start_s": start_s, "services": msgspec.msgpack.encode(services)}
                for start_s, services in periods.items()
            ]
            connection.execute(insert(service_history), rows)
