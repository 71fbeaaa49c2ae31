"""The schedulers to compare with. Each is the real one, given specs that leave it less choice."""

from dataclasses import replace
from enum import StrEnum
from math import ceil

from tidelane.model.amounts import Span
from tidelane.model.specs.workloads import ServiceSpec, WorkloadSpec
from tidelane.sim.scenario import Scenario
from tidelane.sim.serving import demand_curve


class Mode(StrEnum):
    STATIC = "static"
    """Each service keeps the replicas that its peak needs, on cards of their own."""
    EVICT = "evict"
    """The same forecasts, sharing and planning, but only evictions and cold starts."""
    TIDAL = "tidal"


def in_mode(scenario: Scenario, mode: Mode) -> Scenario:
    if mode is Mode.TIDAL:
        return scenario
    specs = {id(arrival.spec): arrival.spec for arrival in scenario.arrivals}
    specs = {key: _narrowed(spec, scenario, mode) for key, spec in specs.items()}
    arrivals = [arrival._replace(spec=specs[id(arrival.spec)]) for arrival in scenario.arrivals]
    return replace(scenario, arrivals=arrivals)


def _narrowed(spec: WorkloadSpec, scenario: Scenario, mode: Mode) -> WorkloadSpec:
    fields: dict[str, object] = {"offload": "none"}
    if spec.preemption == "suspend":
        fields["preemption"] = "evict"
    if mode is Mode.STATIC and isinstance(spec, ServiceSpec):
        _, demand = demand_curve(spec, scenario.traffic.get(spec.name), scenario.settings.until)
        peak = min(max(ceil(round(demand.max(), 6)), spec.replicas.min), spec.replicas.max)
        fields |= {"replicas": Span(peak, peak), "share_gpu": False}
    return spec.model_copy(update=fields)
