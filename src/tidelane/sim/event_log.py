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
        for news in decision.timeline:
            facts = {"gpus": news.gpus, "reason": news.reason}
            if news.event not in ("started", "resumed", "resized") and not news.gpus:
                del facts["gpus"]
            self.write(news.time_ns, news.event, news.name, **facts)

    def rejected(self, at_ns: int, name: str, reason: str) -> None:
        self.write(at_ns, "submitted", name)
        self.write(at_ns, "rejected", name, reason=reason)

    def write(self, at_ns: int, event: str, name: str, **facts: object) -> None:
        line = {"time_s": at_ns / SECOND, "event": event, "workload": name}
        line |= {key: value for key, value in facts.items() if value != ""}
        self._file.write(msgspec.json.encode(line) + b"\n")
