"""Recording demand and forecasting it."""

from tidelane.server.context import Context
from tidelane.server.controllers import Controller
from tidelane.server.forecasts import Forecasts


def begin(context: Context) -> Controller:
    return context.part(Forecasts).run()
