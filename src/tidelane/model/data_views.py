"""Data sets as the API shows them."""

from dataclasses import dataclass

from tidelane.model.data_orders import CopyStage


@dataclass(frozen=True)
class SourceView:
    location: str
    site: str | None
    price: float
    """Per GiB that a node at another site fetches."""


@dataclass(frozen=True)
class CopyView:
    node: str
    site: str | None
    state: CopyStage
    source: str | None
    size_mib: int
    done_mib: int
    in_use: bool
    stale: bool
    """It is of an earlier version, and goes when the work that reads it has ended."""
    reason: str
    """Why the last attempt to fetch it failed."""


@dataclass(frozen=True)
class DatasetView:
    name: str
    size_mib: int
    version: str
    sites: list[str]
    sources: list[SourceView]
    workloads: int
    """Those that name it and have not ended."""
    copies: list[CopyView]
