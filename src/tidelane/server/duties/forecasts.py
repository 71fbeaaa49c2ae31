"""Recording demand and forecasting it."""

from tidelane.server.context import Context
from tidelane.server.duties import Duty
from tidelane.server.forecasts import Forecasts


def begin(context: Context) -> Duty:
    return context.part(Forecasts).run()
