"""Keeping what workloads were measured to use."""

from tidelane.server.context import Context
from tidelane.server.duties import Duty
from tidelane.server.measuring import Measuring


def begin(context: Context) -> Duty:
    return context.part(Measuring).keep_saved()
