"""One try of a request at one replica. The transport tells it what happens, and it keeps score."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from time import monotonic
from typing import Protocol, Self

from tidelane.gateway.outliers import ReplicaHealth
from tidelane.gateway.traffic import TrafficMeter
from tidelane.model.protocol import Endpoint


@dataclass(eq=False, slots=True)
class Backend:
    """A replica as one gateway knows it."""

    endpoint: Endpoint
    attempts: set["Attempt"] = field(default_factory=set)
    health: ReplicaHealth = field(default_factory=ReplicaHealth)
    cooling_down: bool = False
    unreachable: bool = False
    answers: int = 0
    errors: int = 0


class Result(Enum):
    ABANDONED = auto()
    """The caller left, or stopped reading."""
    ANSWERED = auto()
    FAILED = auto()
    DECLINED = auto()


class Scorekeeper(Protocol):
    traffic: TrafficMeter

    def first_byte(self, attempt: "Attempt", now_s: float) -> None: ...

    def finished(self, attempt: "Attempt", now_s: float) -> None: ...


class Attempt:
    """Holds a slot of its replica until the `with` block ends."""

    def __init__(self, keeper: Scorekeeper, backend: Backend, began_s: float, trial: bool) -> None:
        self._keeper, self.backend, self.endpoint = keeper, backend, backend.endpoint
        self.began_s, self.sent_s = began_s, monotonic()
        self.is_trial = trial
        self.on_lost: Callable[[], None] | None = None
        """Called when the replica's node is cut off, to end the exchange."""
        self.result = Result.ABANDONED
        self.status = 0
        self.last_byte_s = 0.0
        backend.attempts.add(self)
        backend.health.sent(self.sent_s)
        self.in_flight = len(backend.attempts)
        """How many requests its replica had when it was sent, itself included."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        now_s = monotonic()
        if not self.last_byte_s:
            self.backend.health.stopped_waiting(now_s)
        self.backend.attempts.remove(self)
        self._keeper.finished(self, now_s)

    def head(self, status: int) -> None:
        """A head is no progress: vLLM sends it before its engine has seen the request."""
        self.status = status
        self._keeper.traffic.heads.add(monotonic() - self.began_s)
        if status >= 500:
            self.fail()
        elif status == 101:  # A WebSocket has no body to wait for.
            self.end()

    def data(self) -> None:
        now_s, health = monotonic(), self.backend.health
        if not self.last_byte_s:
            health.stopped_waiting(now_s)
            if 200 <= self.status < 300:
                self._keeper.first_byte(self, now_s)
        elif self.status < 300:
            self._keeper.traffic.token_gaps.add(now_s - self.last_byte_s)
        self.last_byte_s = now_s
        if self.status < 500:
            health.progressed(now_s)

    def end(self) -> None:
        if not self.last_byte_s:
            self.data()
        if self.result is Result.ABANDONED:
            self.result = Result.ANSWERED

    def fail(self) -> None:
        self.result = Result.FAILED

    def decline(self) -> None:
        self.result = Result.DECLINED
