"""Noticing agents that have stopped speaking."""

from tidelane.server.context import Context
from tidelane.server.duties import Duty


def begin(context: Context) -> Duty:
    return context.agents.watch_for_silence()
