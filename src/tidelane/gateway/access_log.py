"""One line of JSON for each request. It holds no body, header or query, so no prompt or key."""

import asyncio
import logging
from pathlib import Path

import msgspec

from tidelane.model.errors import Refused

log = logging.getLogger(__name__)

WRITE_AFTER_S = 0.2


class Entry(msgspec.Struct, omit_defaults=True):
    time: float
    request_id: str
    remote: str
    method: str
    path: str
    status: int
    duration_s: float
    user: str = ""
    key: str = ""
    """Its name."""
    service: str = ""
    model: str = ""
    input_tokens: int | None = None
    output_tokens: int | None = None
    estimated: bool = False


class AccessLog:
    """The file is opened anew for each batch, so workers share it and rotation needs no signal."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._entries: list[Entry] = []
        self._failing = False
        try:
            self._append(b"")
        except OSError as error:
            raise Refused(f"--access-log: cannot write {file}: {error.strerror}.") from None

    def add(self, entry: Entry) -> None:
        if not self._entries:
            asyncio.get_running_loop().call_later(WRITE_AFTER_S, self.flush)
        self._entries.append(entry)

    def flush(self) -> None:
        entries, self._entries = self._entries, []
        try:
            self._append(msgspec.json.Encoder().encode_lines(entries))
        except OSError as error:
            if not self._failing:
                log.warning("cannot write the access log %s: %s", self._file, error.strerror)
            self._failing = True
        else:
            self._failing = False

    def _append(self, lines: bytes) -> None:
        with self._file.open("ab", buffering=0) as file:
            file.write(lines)
