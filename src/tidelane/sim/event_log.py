"""What happened to each workload, as JSON Lines in the order of effect."""

from typing import BinaryIO

import msgspec

from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.model.units import SECOND


class EventLog:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def decided(self, _: list[Event], decision: Decision) -> None:
        for notice in decision.timeline:
            facts = {"gpus": notice.gpus, "reason": notice.reason}
            if notice.event not in ("started", "resumed", "resized") and not notice.gpus:
                del facts["gpus"]
            self.write(notice.time_ns, notice.event, notice.name, **facts)

    def rejected(self, at_ns: int, name: str, reason: str) -> None:
        self.write(at_ns, "submitted", name)
        self.write(at_ns, "rejected", name, reason=reason)

    def write(self, at_ns: int, event: str, name: str, **facts: object) -> None:
        line = {"time_s": at_ns / SECOND, "event": event, "workload": name}
        line |= {key: value for key, value in facts.items() if value != ""}
        self._file.write(msgspec.json.encode(line) + b"\n")
