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

    def plus(self, answers: int, errors: int) -> "ErrorCount":
        kept = min(MAX_ANSWERS / (self.answers + answers), 1)
        return ErrorCount(self.answers * kept + answers, self.errors * kept + errors)


class ErrorRates:
    def __init__(self) -> None:
        self._by_service: dict[str, dict[int, ErrorCount]] = {}
        self._compared: dict[str, dict[int, ErrorCount]] = {}
        """The same, but since one moment for all revisions of a service."""

    def of(self, service: str, version: int) -> ErrorCount:
        return self._by_service.get(service, {}).get(version, ErrorCount())

    def add(self, service: str, version: int, answers: int, errors: int) -> None:
        for by_service in (self._by_service, self._compared):
            counts = by_service.setdefault(service, {})
            counts[version] = counts.get(version, ErrorCount()).plus(answers, errors)

    def compared(self, service: str, version: int) -> ErrorCount:
        return self._compared.get(service, {}).get(version, ErrorCount())

    def restart_comparison(self, service: str) -> None:
        self._compared.pop(service, None)

    def keep_only(self, service: str, version: int) -> None:
        self._by_service[service] = {version: self.of(service, version)}
        self.restart_comparison(service)

    def forget(self, service: str) -> None:
        self._by_service.pop(service, None)
        self.restart_comparison(service)
