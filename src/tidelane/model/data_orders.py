"""What a node is told about data, and what it answers. Its fetchers import this, so it is light."""

from enum import StrEnum

from msgspec import Struct


class CopyStage(StrEnum):
    FETCHING = "fetching"
    READY = "ready"
    FAILED = "failed"


class CopyOrder(Struct, frozen=True, omit_defaults=True):
    """A copy that a node is to hold. The fields from `location` on are those of its source."""

    key: str
    stage: CopyStage
    """As the server knows it."""
    attempt: int
    size_mib: int
    fault: str = ""
    """Why it could not be fetched, as when a secret is missing or its version is out of date."""
    location: str = ""
    endpoint: str | None = None
    region: str | None = None
    revision: str | None = None
    include: tuple[str, ...] = ()
    checksums: bool = True
    credentials: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"CopyOrder({self.key!r}, {self.stage}, {self.attempt})"


class CopyStatus(Struct, frozen=True, omit_defaults=True):
    """The whole truth about one copy, so that repeating it does no harm."""

    key: str
    stage: CopyStage
    attempt: int = 0
    done_mib: int = 0
    fault: str = ""


class Progress(Struct, frozen=True, omit_defaults=True):
    """A line from a fetcher to its agent."""

    done_mib: int = 0
    fault: str = ""


class DataMount(Struct, frozen=True, omit_defaults=True):
    """Where a launch finds one data set: in a folder of its site, or else in the cache."""

    dataset: str
    folder: str = ""
    key: str = ""
