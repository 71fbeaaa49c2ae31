"""Intervals in which GPUs, CPU and memory were held, one by one and as columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tidelane.model.hardware import Pairs

Integers = NDArray[np.int64]
Resource = Literal["gpu", "cpu", "memory"]

MAX_AMOUNT = 2**31 - 1
"""The most that one row holds: two million cores, or 2 PiB."""

_ROW = np.dtype([("account", "<u4"), ("milli", "<i4"), ("start_ns", "<i8"), ("end_ns", "<i8")])


class Account(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What was held, and by whom. Without a user, it is the fleet's having it."""

    pool: str
    model: str
    """Empty for CPU and memory."""
    quoted: int | None = None
    """Its machine's price per GPU-hour, where that is not its pool's.

    CPU and memory have it wherever the machine is rented, since the rent pays for them too.
    """
    user: str = ""
    queue: str = ""
    tier: str = ""
    labels: Pairs = ()
    resource: Resource = "gpu"

    @property
    def of_fleet(self) -> "Account":
        return Account(self.pool, self.model, self.quoted, resource=self.resource)


class Interval(NamedTuple):
    account: Account
    workload: str
    milli: int
    """Thousandths of a GPU or a core, or MiB. Negative where it takes back part of another."""
    start_ns: int
    end_ns: int


class IntervalBlock(msgspec.Struct, frozen=True):
    """Intervals as they are stored. Reading a million rows one by one would take seconds."""

    accounts: list[bytes]
    rows: bytes
    workloads: msgspec.Raw
    """One for each row, left encoded since few statements ask for them."""

    @classmethod
    def of(cls, intervals: Sequence[Interval]) -> "IntervalBlock":
        codes: dict[Account, int] = {}
        rows = [(codes.setdefault(i.account, len(codes)), *i[2:]) for i in intervals]
        return cls(
            [msgspec.msgpack.encode(account) for account in codes],
            np.array(rows, _ROW).tobytes(),
            msgspec.Raw(msgspec.msgpack.encode([interval.workload for interval in intervals])),
        )


class Timesheet:
    """Any number of blocks as one table."""

    def __init__(self, blocks: Iterable[IntervalBlock]) -> None:
        self._blocks = list(blocks)
        codes: dict[bytes, int] = {}
        tables = [np.zeros(0, _ROW)]
        for block in self._blocks:
            table = np.frombuffer(block.rows, _ROW).copy()
            shared = [codes.setdefault(account, len(codes)) for account in block.accounts]
            table["account"] = np.array(shared, np.uint32)[table["account"]]
            tables.append(table)
        self.accounts: list[Account] = list(map(msgspec.msgpack.Decoder(Account).decode, codes))
        self.rows = np.concatenate(tables)

    @cached_property
    def workloads(self) -> tuple[list[str], Integers]:
        """Their names, and each row's place among those."""
        codes: dict[str, int] = {}
        names = (name for block in self._blocks for name in msgspec.msgpack.decode(block.workloads))
        places = np.fromiter((codes.setdefault(name, len(codes)) for name in names), np.int64)
        return list(codes), places

    def sums(self, classes: Integers, edges: Sequence[int]) -> "SpanTotals":
        """Amount times nanoseconds for each class of rows, between each edge and the next."""
        bounds, spans = np.array(edges, np.int64), len(edges) - 1
        start = np.maximum(self.rows["start_ns"], edges[0])
        end = np.minimum(self.rows["end_ns"], edges[-1])
        first = np.searchsorted(bounds, start, "right") - 1
        pieces = np.where(start < end, np.searchsorted(bounds, end, "left") - first, 0)
        row = np.repeat(np.arange(len(pieces)), pieces)
        span = first[row] + np.arange(len(row)) - np.repeat(pieces.cumsum() - pieces, pieces)
        length = np.minimum(end[row], bounds[span + 1]) - np.maximum(start[row], bounds[span])
        cells, cell = np.unique(classes[row] * spans + span, return_inverse=True)
        # A week of eight GPUs is already half of what 64 bits hold, so add up in three parts.
        amounts, milli = np.zeros(len(cells), object), self.rows["milli"][row].astype(np.int64)
        for shift in (0, 21, 42):
            part = np.zeros(len(cells), np.int64)
            np.add.at(part, cell, (length >> shift & (1 << 21) - 1) * milli)
            amounts += part.astype(object) << shift
        return SpanTotals((cells // spans).tolist(), (cells % spans).tolist(), amounts.tolist())


@dataclass(frozen=True)
class SpanTotals:
    classes: list[int]
    spans: list[int]
    amounts: list[int]
