"""How many of their latest requests the revisions of each service have failed."""

from typing import NamedTuple

MAX_ANSWERS = 200
"""About how many answers are remembered."""


class ErrorCount(NamedTuple):
    answers: float = 0
    errors: float = 0

    @property
    def rate(self) -> float:
        return self.errors / self.answers if self.answers else 0


class ErrorRates:
    def __init__(self) -> None:
        self._by_service: dict[str, dict[int, ErrorCount]] = {}

    def of(self, service: str, version: int) -> ErrorCount:
        return self._by_service.get(service, {}).get(version, ErrorCount())

    def add(self, service: str, version: int, answers: int, errors: int) -> None:
        earlier = self.of(service, version)
        kept = min(MAX_ANSWERS / (earlier.answers + answers), 1)
        self._by_service.setdefault(service, {})[version] = ErrorCount(
            earlier.answers * kept + answers, earlier.errors * kept + errors
        )

    def keep_only(self, service: str, version: int) -> None:
        self._by_service[service] = {version: self.of(service, version)}

    def forget(self, service: str) -> None:
        self._by_service.pop(service, None)
