"""Keeping the readings of the dashboard and of Prometheus fresh."""

from tidelane.server.context import Context
from tidelane.server.duties import Duty
from tidelane.server.watch.watch import Watch


def begin(context: Context) -> Duty:
    return context.part(Watch).run()
