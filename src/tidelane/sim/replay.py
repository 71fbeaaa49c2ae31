"""A live server's steps, written down and taken again to see that they come out the same."""

import hashlib
import os
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import msgspec

from tidelane.core.engine import Engine
from tidelane.core.queries import ClusterState
from tidelane.model.changes import Decision
from tidelane.model.errors import Problem, Refused
from tidelane.model.events import Event
from tidelane.model.records import Record
from tidelane.sim.event_log import EventLog
from tidelane.store.codec import Decoder, encode


class Line(msgspec.Struct, omit_defaults=True):
    """Either a step, or the records from which a server began."""

    time_ns: int
    records: list[msgspec.Raw] | None = None
    events: list[msgspec.Raw] = []
    digest: str = ""


class Replay(msgspec.Struct):
    steps: int = 0
    changes: int = 0
    differs_at_line: int | None = None


class Recorder:
    def __init__(self, path: Path, state: Callable[[], ClusterState]) -> None:
        self._path, self._state = path, state
        self.began()

    def began(self) -> None:
        state = self._state()
        self._write(Line(state.now, [msgspec.Raw(encode(r)) for r in state.records()]))

    def stepped(self, events: list[Event], decision: Decision) -> None:
        written = [msgspec.Raw(encode(event)) for event in events]
        self._write(Line(self._state().now, events=written, digest=_digest(decision)))

    def _write(self, line: Line) -> None:
        # It holds specs with their variables, and the keys of nodes.
        try:
            with open(self._path, "ab", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.write(encode(line) + b"\n")
        except OSError as error:
            message = f"cannot record there: {(error.strerror or '').lower()}."
            raise Refused(Problem(message, place=str(self._path))) from None


def replay(path: Path, log: EventLog | None = None) -> Replay:
    """It stops at the first step whose decision is not the recorded one."""
    engine, found = Engine(), Replay()
    for number, line, things in _read(path):
        if line.records is not None:
            engine = Engine(things)
            engine.state.now = line.time_ns
            continue
        decision = engine.step(line.time_ns, things)
        found.steps += 1
        found.changes += len(decision.changes)
        if log:
            log.decided(things, decision)
        if _digest(decision) != line.digest:
            found.differs_at_line = number
            break
    return found


def _read(path: Path) -> Iterator[tuple[int, Line, list[Any]]]:
    read_record, read_event = Decoder(_any_kind_of(Record)), Decoder(_any_kind_of(Event))
    number = 0
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if number > 1 and not text.endswith(b"\n"):
                    return  # The server was stopped while it wrote.
                line = msgspec.json.decode(text, type=Line)
                read = read_event if line.records is None else read_record
                yield number, line, [read(bytes(raw)) for raw in line.records or line.events]
    except OSError as error:
        message = f"cannot read it: {(error.strerror or '').lower()}."
        raise Refused(Problem(message, place=str(path))) from None
    except msgspec.DecodeError:
        pass
    else:
        if number:
            return
    message = "this is no recording of this version. Make one with TIDELANE_RECORD set."
    raise Refused(Problem(message, place=f"{path}:{max(number, 1)}"))


def _any_kind_of(base: type) -> Any:
    return reduce(or_, base.__subclasses__())


def _digest(decision: Decision) -> str:
    data = encode([decision.changes, decision.timeline])
    return hashlib.blake2b(data, digest_size=8).hexdigest()
