"""A pool of nodes that are borrowed from the offers of Apache Mesos."""

from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from tidelane.model.amounts import Span
from tidelane.model.specs.fields import Nanoseconds, Range, Text, Texts
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.units import MINUTE, SECOND


class MesosPoolSpec(PoolSpec):
    ANCHORS = ("masters", "user", "principal")

    provider: Literal["mesos"]
    nodes: Range = Span(0, 1)
    lead_time: Nanoseconds = 30 * SECOND
    start_timeout: Nanoseconds = 5 * MINUTE
    masters: Texts = ()
    """The URL of each master, such as `http://mesos-1:5050`."""
    user: Text | None = None
    """The Unix user that its tasks, and so all jobs on them, run as."""
    role: Text = "*"
    """The role whose offers it takes."""
    principal: Text | None = None
    """Who the framework is to Mesos."""
    secret_file: Text | None = None
    """A file on the server with the principal's secret, for basic authentication."""
    attributes: dict[Text, Text] = Field(default_factory=dict)
    """Only Mesos agents with these attributes are used."""
    offer_wait: Nanoseconds = 10 * SECOND
    """How long a request waits for offers that fit it. At most 1m."""
    setup: Text | None = None
    """Shell lines that run in the task before Tidelane's agent starts."""
    python: Text = "python3"
    """A Python on the Mesos agents that has Tidelane."""

    @field_validator("masters")
    @classmethod
    def _are_urls(cls, masters: tuple[str, ...]) -> tuple[str, ...]:
        for url in map(urlsplit, masters):
            if url.username:
                raise ValueError("a URL shows in get. Use principal and secret_file to sign in.")
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError(
                    f"{url.geturl()!r:.80} is not a master's URL. Write it like http://mesos-1:5050."
                )
        return masters

    @field_validator("offer_wait")
    @classmethod
    def _is_short(cls, wait_ns: int) -> int:
        if not 0 < wait_ns <= MINUTE:
            raise ValueError("offers are kept from other frameworks meanwhile. Write 1s to 1m.")
        return wait_ns

    @property
    def required(self) -> tuple[str, ...]:
        return "masters", "user", "cpu", "memory", *(["principal"] if self.secret_file else [])
