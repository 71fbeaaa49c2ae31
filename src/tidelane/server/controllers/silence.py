"""Noticing agents that have stopped speaking."""

from tidelane.server.context import Context
from tidelane.server.controllers import Controller


def begin(context: Context) -> Controller:
    return context.agents.watch_for_silence()
