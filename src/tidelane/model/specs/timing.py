"""When a job may start, and when it runs again."""

from datetime import UTC
from typing import Annotated

from pydantic import AfterValidator

from tidelane.model.calendar import next_cron_match, parse_begin, zone_of
from tidelane.model.specs.fields import Section, Text


def _checked_begin(text: str) -> str:
    parse_begin(text, 0, UTC)
    return text


def _checked_cron(text: str) -> str:
    next_cron_match(text, 0, UTC)
    return text


def _checked_zone(name: str) -> str:
    zone_of(name)
    return name


Begin = Annotated[Text, AfterValidator(_checked_begin)]
Zone = Annotated[Text, AfterValidator(_checked_zone)]


class TimingFields(Section):
    hold: bool = False
    """Submit it on hold. It starts only after `tidelane release`."""
    begin: Begin | None = None
    """Its earliest start: a delay such as `2h`, or a time such as `2027-03-29T22:00`."""
    cron: Annotated[Text, AfterValidator(_checked_cron)] | None = None
    """Run it at these times until it is cancelled, as in a crontab: `0 2 * * *` or `@daily`."""
    timezone: Zone = "UTC"
    """Where the times in `begin` and `cron` are read."""

    def begin_ns(self, now_ns: int) -> int:
        """What `begin` comes to if it is given now, or 0 if there is no need to wait."""
        at_ns = parse_begin(self.begin, now_ns, zone_of(self.timezone)) if self.begin else 0
        return at_ns if at_ns > now_ns else 0

    def first_run_ns(self, now_ns: int) -> int:
        begin_ns = self.begin_ns(now_ns)
        return self.next_run_ns(max(begin_ns - 1, now_ns)) or begin_ns

    def next_run_ns(self, after_ns: int) -> int:
        """By `cron`, or 0 without one."""
        return next_cron_match(self.cron, after_ns, zone_of(self.timezone)) if self.cron else 0
