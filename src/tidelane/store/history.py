"""What the fleet did, summed over periods. Each length of period keeps a fixed number of them."""

from collections.abc import Iterable, Sequence

import msgspec
from sqlalchemy import (
    Engine,
    delete,
    insert,
    select,
)

from tidelane.accounting.loss import GpuTime
from tidelane.model.overview import HandOver
from tidelane.store.schema import history

_HANDOVERS_STEP_S = 0
"""No period has this length. Its one row lists the latest of the hand-overs that they count."""


class Period(msgspec.Struct, omit_defaults=True, gc=False):
    """Sums, so that periods add up exactly. They are stored, so a new field needs a default."""

    start_s: int = 0
    seconds: float = 0
    """How much of the period a server saw."""
    peak: float = 0
    """The most GPUs that replicas held at once."""
    # GPU-seconds:
    serving: float = 0
    training: float = 0
    held: float = 0
    idle: float = 0
    down: float = 0
    demand: float = 0
    forecast: float = 0
    lost: float = 0
    # What the whole fleet cost, in the currency:
    cost: float = 0
    # Counts, and the seconds that the hand-overs took:
    requests: int = 0
    failures: int = 0
    pause: int = 0
    pause_s: float = 0
    offload: int = 0
    offload_s: float = 0
    evict: int = 0
    evict_s: float = 0
    time: GpuTime = GpuTime()
    """The same GPU-seconds, as the causes of loss need them."""

    def add(self, other: "Period") -> None:
        self.peak = max(self.peak, other.peak)
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))


_SUMS = tuple(name for name in Period.__struct_fields__ if name not in ("start_s", "peak"))


def load_periods(database: Engine, step_s: int) -> list[Period]:
    query = select(history.c.period).where(history.c.step_s == step_s).order_by(history.c.start_s)
    with database.connect() as connection:
        return [msgspec.json.decode(row, type=Period) for row in connection.scalars(query)]


def load_handovers(database: Engine) -> list[HandOver]:
    query = select(history.c.period).where(history.c.step_s == _HANDOVERS_STEP_S)
    with database.connect() as connection:
        return msgspec.json.decode(connection.scalar(query) or b"[]", type=list[HandOver])


def save_periods(
    database: Engine,
    tails: Iterable[tuple[int, int, list[Period]]],
    handovers: Sequence[HandOver] = (),
) -> None:
    """For each step: drop what began before a time, and write its latest periods anew."""
    with database.begin() as connection:
        connection.execute(delete(history).where(history.c.step_s == _HANDOVERS_STEP_S))
        if handovers:
            listed = msgspec.json.encode(handovers)
            row = {"step_s": _HANDOVERS_STEP_S, "start_s": 0, "period": listed}
            connection.execute(insert(history), row)
        for step_s, oldest_s, periods in tails:
            start = history.c.start_s
            outdated = (start < oldest_s) | (start >= periods[0].start_s)
            connection.execute(delete(history).where(history.c.step_s == step_s, outdated))
            rows = [
                {"step_s": step_s, "start_s": p.start_s, "period": msgspec.json.encode(p)}
                for p in periods
            ]
            connection.execute(insert(history), rows)
