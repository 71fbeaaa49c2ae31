"""What gateways and the forecaster say of a service's demand and replicas."""

from tidelane.core.lifecycle.completion import fail_replica
from tidelane.core.lifecycle.transitions import evict, record_event
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason
from tidelane.model.events import DemandSeen
from tidelane.model.forecasts import Forecast
from tidelane.model.states import Stage


def on_demand_seen(event: DemandSeen, state: ClusterState) -> None:
    state.demand.report(event.source, event.demands)
    for demand in event.demands:
        for traffic in demand.replicas if demand.service in state.services else ():
            if traffic.answers:
                state.error_rates.add(
                    demand.service, traffic.revision, traffic.answers, traffic.errors
                )
            if traffic.unhealthy:
                _replace_unhealthy(state, traffic.allocation)


def on_forecast(event: Forecast, state: ClusterState) -> None:
    if event.service in state.services:
        state.forecasts[event.service] = event


def _replace_unhealthy(state: ClusterState, allocation: str) -> None:
    if (replica := state.allocations.get(allocation)) and replica.stage is Stage.RUNNING:
        note = f"replica {replica.rank} failed its requests while other replicas answered theirs"
        record_event(state, replica, EventReason.FAILED, note)
        evict(state, replica, note)
        fail_replica(state, state.workloads[replica.workload], note, replica)
