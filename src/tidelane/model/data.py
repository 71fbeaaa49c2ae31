"""Copies of data sets in nodes' caches: what the core records, orders and is told."""

from tidelane.model.data_orders import CopyStage, CopyStatus
from tidelane.model.events import Event
from tidelane.model.records import Record

__all__ = ["CopiesObserved", "Copy", "CopyStage", "CopyStatus"]


class Copy(Record, frozen=True):
    """One data set on one node. Putting it orders the fetch, and dropping it evicts the files.

    Its id is `node/key`.
    """

    node: str
    dataset: str
    key: str
    """Names its source and version, as `DatasetSpec.by_key` has them."""
    size_mib: int
    """The room that it is given."""
    stage: CopyStage
    since_ns: int
    """When it entered this stage."""
    used_ns: int = 0
    """When work last ended on it, or else when it was ordered."""
    attempt: int = 0
    """Counts the orders to try again, so that a stale report can be told."""
    fault: str = ""
    """Why the last attempt failed."""


class CopiesObserved(Event, frozen=True):
    node: str
    statuses: tuple[CopyStatus, ...]
