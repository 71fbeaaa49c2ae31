"""What gateways and the forecaster say of a service's demand."""

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.events import DemandSeen
from tidelane.model.forecasts import Forecast


def on_demand_seen(event: DemandSeen, state: ClusterState) -> None:
    state.demand.report(event.source, {d.service: d.peak for d in event.demands})


def on_forecast(event: Forecast, state: ClusterState) -> None:
    if event.service in state.services:
        state.forecasts[event.service] = event
