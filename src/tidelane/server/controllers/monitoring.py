"""Keeping the readings of the dashboard and of Prometheus fresh."""

from tidelane.server.context import Context
from tidelane.server.controllers import Controller
from tidelane.server.monitoring.monitor import Monitor


def begin(context: Context) -> Controller:
    return context.part(Monitor).run()
