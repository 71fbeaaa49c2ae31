"""What is to be simulated, read from spec files and the traces that they name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tidelane.core.queries import overlay
from tidelane.formats.job_traces import read_job_trace
from tidelane.formats.spec_files import Document, read_specs
from tidelane.formats.traffic import Series, read_traffic
from tidelane.model.errors import Problem, Refused, suggestion
from tidelane.model.hardware import Hardware
from tidelane.model.specs.base import Spec
from tidelane.model.specs.node import NodeSpec
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.specs.reservation import ReservationSpec
from tidelane.model.specs.simulation import Fault, ServiceSimulation, SimulationSpec
from tidelane.model.specs.workloads import JobSpec, ServiceSpec, WorkloadSpec
from tidelane.sim.admission import Admission
from tidelane.sim.arrivals import Arrival, check_can_be_simulated, traced_arrivals
from tidelane.sim.reservations import as_simulated


class Traffic(NamedTuple):
    series: Series
    peak_replicas: float | None = None


@dataclass(frozen=True)
class Scenario:
    settings: SimulationSpec
    nodes: dict[str, Hardware]
    arrivals: Sequence[Arrival]
    """In order of time."""
    declarations: Sequence[Spec] = ()
    traffic: dict[str, Traffic] = field(default_factory=dict)
    """By the name of the service."""


def read_scenario(paths: Iterable[Path]) -> Scenario:
    return scenario_of(read_specs(list(paths), runnable=False))


def scenario_of(documents: Sequence[Document]) -> Scenario:
    nodes: dict[str, Hardware] = {}
    declarations: list[Spec] = []
    arrivals, traffic = [], {}
    settings: Document | None = None
    admission = Admission([document.spec for document in documents])
    for document in documents:
        spec = document.spec
        try:
            if isinstance(spec, SimulationSpec):
                if settings:
                    raise Refused(Problem("a scenario has one simulation. Merge them.", "type"))
                settings = document
            elif isinstance(spec, WorkloadSpec):
                arrivals.append(admission.admit(_arrival(spec)))
                if isinstance(spec, ServiceSpec) and spec.simulate and spec.simulate.traffic:
                    path = document.folder / spec.simulate.traffic
                    series = read_traffic(path, spec.simulate.demand)
                    traffic[spec.name] = Traffic(series, spec.simulate.peak_replicas)
            elif isinstance(spec, NodeSpec):
                if spec.idle_watts is not None:
                    declarations.append(spec)
                for name in spec.node_names():
                    nodes[name] = overlay(nodes.get(name, AMPLE_HOST), spec)
            elif isinstance(spec, PoolSpec):
                spec.check_lead_time()
                declarations.append(spec)
            elif not isinstance(spec, ReservationSpec):
                declarations.append(spec)
        except Refused as refusal:
            raise _located(refusal, document) from None
    if not nodes and not any(spec.type == "pool" for spec in declarations):
        raise Refused('the scenario has no hardware. Add "type: node" with "gpu: H100:8".')
    simulation = settings.spec if settings else SimulationSpec()
    assert isinstance(simulation, SimulationSpec)
    if settings:
        try:
            _check_faults(simulation, nodes)
            if simulation.jobs:
                jobs = read_job_trace(settings.folder / simulation.jobs, simulation.job_gpus)
                traced = traced_arrivals(jobs, simulation, nodes, {a.name for a in arrivals})
                arrivals += map(admission.admit, traced)
        except Refused as refusal:
            raise _located(refusal, settings) from None
    for document in documents:
        try:
            if isinstance(document.spec, ReservationSpec):
                declarations.append(as_simulated(document.spec, simulation, nodes))
        except Refused as refusal:
            raise _located(refusal, document) from None
    arrivals.sort(key=lambda arrival: arrival.at_ns)
    return Scenario(simulation, nodes, arrivals, declarations, traffic)


def losing(scenario: Scenario, site: str) -> Scenario:
    """The same, but that a site goes for good at the peak of demand."""
    if not nodes_at(site, scenario.nodes):
        sites = {v for node in scenario.nodes.values() for k, v in node.labels if k == "site"}
        raise Refused(f'no node has the label "site: {site}". {suggestion(site, sites)}')
    faults = (*scenario.settings.faults, Fault(at="peak", site=site))
    return replace(scenario, settings=scenario.settings.model_copy(update={"faults": faults}))


def nodes_at(site: str, nodes: dict[str, Hardware]) -> list[str]:
    return [name for name, hardware in nodes.items() if ("site", site) in hardware.labels]


AMPLE_HOST = Hardware(cpu_milli=10**9, memory_mib=1 << 30, cache_mib=1 << 40)
"""What a node has where its spec leaves out cpu, memory or cache: so much that none matters."""


def _arrival(spec: WorkloadSpec) -> Arrival:
    assert isinstance(spec, JobSpec | ServiceSpec)
    if isinstance(spec, JobSpec) and spec.simulate is None:
        raise Refused(Problem('it is missing. Add "simulate: {duration: 2h}".', "simulate"))
    if isinstance(spec, JobSpec):
        check_can_be_simulated(spec)
    facts = spec.simulate or ServiceSimulation()
    # Without the block, the scheduler could not see a job's duration even if it looked.
    return Arrival(facts.submit, spec.name, spec.model_copy(update={"simulate": None}), facts)


def _check_faults(simulation: SimulationSpec, nodes: dict[str, Hardware]) -> None:
    for fault in simulation.faults:
        if fault.node and fault.node not in nodes:
            message = f'there is no node "{fault.node}". Name one such as {next(iter(nodes), "")}.'
            raise Refused(Problem(message, "faults"))
        if fault.site and not nodes_at(fault.site, nodes):
            message = f'no node is at that site. Give some "labels: {{site: {fault.site}}}".'
            raise Refused(Problem(message, "faults"))


def _located(refusal: Refused, document: Document) -> Refused:
    return Refused(*(p if p.place else document.locate(p) for p in refusal.problems))
