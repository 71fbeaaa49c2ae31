"""What a check is, what it is given and what it reports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from multiprocessing.connection import Connection
from pathlib import Path

REHEARSED = "CPU rehearsal, not a GPU's result."


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class Skipped(Exception):
    """The check does not apply here. The text says why."""


@dataclass(frozen=True)
class Card:
    model: str
    memory_mib: int
    visible_as: str
    """Its name in `CUDA_VISIBLE_DEVICES`."""


@dataclass(frozen=True)
class Measurement:
    """A figure that later checks compare theirs with."""

    name: str
    value: float


@dataclass(frozen=True)
class Context:
    """What a check is given. All that it reports is sent at once, so a time-out loses none."""

    card: Card | None
    """Without one, GPU checks are rehearsed on the CPU."""
    folder: Path
    earlier: Mapping[str, float]
    """The measurements of the checks that passed before it."""
    pipe: Connection

    def note(self, line: str, target: str = "") -> None:
        """Targets are for GPUs, so a rehearsal leaves them out."""
        self.pipe.send(f"{line} (target: {target})" if target and self.card else line)

    def publish(self, finding: Card | Measurement) -> None:
        self.pipe.send(finding)


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Context], None]
    """It fails by raising."""
    usual_s: float
    """About how long it takes. It starts only if this much of the run's time is left."""
    needs: tuple[str, ...] = ()
    """Modules without which it is skipped."""
    uses_gpu: bool = True
    can_rehearse: bool = True
    parallel: bool = False
    """It times nothing, so it may run beside others of its kind."""

    @property
    def timeout_s(self) -> float:
        return 60 + 2 * self.usual_s


@dataclass
class Result:
    name: str
    status: Status
    detail: str
    gpu: str | None = None
    """The model of the card that it ran on."""
    seconds: float = 0
    measurements: dict[str, float] = field(default_factory=dict)
