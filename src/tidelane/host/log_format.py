"""A daemon's own log: lines for people, or JSON for a collector."""

import json
import logging
import os
from datetime import UTC, datetime

from tidelane.model.errors import Refused

_LEVELS = ("debug", "info", "warning", "error")
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class JsonLines(logging.Formatter):
    """One object a line. What a call passes as `extra` becomes fields."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure_logging() -> None:
    handler = logging.StreamHandler()
    if _setting("TIDELANE_LOG_FORMAT", ("text", "json"), "text") == "json":
        handler.setFormatter(JsonLines())
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s: %(message)s", handlers=[handler]
    )
    logging.getLogger("tidelane").setLevel(_setting("TIDELANE_LOG_LEVEL", _LEVELS, "info").upper())


def _setting(variable: str, choices: tuple[str, ...], default: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or default
    if value not in choices:
        raise Refused(f'{variable}: "{value}" is not known. Use one of {", ".join(choices)}.')
    return value
