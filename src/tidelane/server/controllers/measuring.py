"""Keeping what workloads were measured to use."""

from tidelane.server.context import Context
from tidelane.server.controllers import Controller
from tidelane.server.measuring import Measuring


def begin(context: Context) -> Controller:
    return context.part(Measuring).keep_saved()
