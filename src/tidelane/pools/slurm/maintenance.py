"""Slurm starts no job that would run into maintenance, so before it a pilot must be shorter."""

from collections.abc import Collection

from tidelane.formats.hostlists import expand
from tidelane.model.units import MINUTE, SECOND
from tidelane.pools.slurm.scontrol import records_in

SHOW_RESERVATIONS = ("env", "SLURM_TIME_FORMAT=%s", "scontrol", "--oneliner", "show", "reservation")
MIN_PILOT_NS = 5 * MINUTE


def next_window_ns(reservations: str, nodes: Collection[str], now_ns: int) -> int | None:
    """When maintenance next begins on any of these nodes, if a pilot still fits before it."""
    starts = (
        int(record["StartTime"]) * SECOND
        for record in records_in(reservations)
        if "MAINT" in record.get("Flags", "").split(",") and record.get("StartTime", "").isdecimal()
        if any(node in nodes for node in expand(record.get("Nodes", "")))
    )
    first_ns = min((start for start in starts if start > now_ns), default=None)
    return first_ns if first_ns and first_ns - now_ns >= MIN_PILOT_NS else None


def least_minutes(window_ns: int, now_ns: int) -> int:
    """For `--time-min`. Not all that is left, so that the pilot may first wait in the queue."""
    return max((window_ns - now_ns) * 3 // 4 // MINUTE, 1)
