"""When a job may start."""

from datetime import UTC
from typing import Annotated

from pydantic import AfterValidator

from tidelane.model.calendar import parse_begin
from tidelane.model.specs.fields import Section, Text


def _checked_begin(text: str) -> str:
    parse_begin(text, 0, UTC)
    return text


class TimingFields(Section):
    hold: bool = False
    """Submit it on hold. It starts only after `tidelane release`."""
    begin: Annotated[Text, AfterValidator(_checked_begin)] | None = None
    """Its earliest start: a delay such as `2h`, or a time, in UTC unless it gives an offset."""

    def begin_ns(self, now_ns: int) -> int:
        """Its earliest start if it is submitted now, or 0 if it need not wait."""
        at_ns = parse_begin(self.begin, now_ns, UTC) if self.begin else 0
        return at_ns if at_ns > now_ns else 0
