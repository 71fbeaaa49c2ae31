"""Nodes that join, lose power and return."""

from collections.abc import Callable

import numpy as np

from tidelane.model.events import Event, NodeGone, NodeJoined, NodeSilent
from tidelane.model.specs.simulation import Fault
from tidelane.model.specs.workloads import ServiceSpec
from tidelane.model.units import SECOND
from tidelane.sim.agents import Agents
from tidelane.sim.clock import Clock
from tidelane.sim.scenario import Scenario, nodes_at
from tidelane.sim.serving import demand_curve
from tidelane.sim.tally import Tally

NOTICED_AFTER_NS = 10 * SECOND
"""How long the server takes to find that a node is not responding."""


class Machines:
    def __init__(self, clock: Clock, agents: Agents, post: Callable[[Event], None]) -> None:
        self.up: dict[str, NodeJoined] = {}
        self.gpus = Tally()
        self.losses: list[tuple[Fault, int]] = []
        """Each fault that has struck, and when."""
        self._clock, self._agents, self._post = clock, agents, post
        self._outages: dict[str, int] = {}

    def join(self, joined: NodeJoined) -> None:
        if joined.node not in self.up:
            self.gpus.shift(self._clock.now, len(joined.hardware.devices))
        self.up[joined.node] = joined
        self._post(joined)

    def cut_power(self, name: str) -> None:
        """All that runs there dies, and the core is not told."""
        if joined := self.up.pop(name, None):
            self.gpus.shift(self._clock.now, -len(joined.hardware.devices))
            for task in [t for t in self._agents.tasks.values() if t.allocation.node == name]:
                self._agents.kill(task)

    def remove(self, name: str, reason: str) -> None:
        self.cut_power(name)
        self._post(NodeGone(name, reason))

    def plan_faults(self, scenario: Scenario) -> None:
        for fault in scenario.settings.faults:
            at_ns = _peak_ns(scenario) if fault.at == "peak" else fault.at
            names = [fault.node] if fault.node else nodes_at(fault.site or "", scenario.nodes)
            self._clock.at(at_ns, self.losses.append, (fault, at_ns))
            for name in names:
                self._clock.at(at_ns, self._lose, NodeJoined(name, scenario.nodes[name]), fault)

    def _lose(self, joined: NodeJoined, fault: Fault) -> None:
        name = joined.node
        self._outages[name] = self._outages.get(name, 0) + 1
        self.cut_power(name)
        self._clock.after(NOTICED_AFTER_NS, self._while_down, name, NodeSilent(name))
        self._clock.after(fault.confirmed_after, self._while_down, name, _gone(name))
        if fault.lasts is not None:
            self._clock.after(fault.lasts, self._return, joined)

    def _while_down(self, name: str, event: Event) -> None:
        if name not in self.up:
            self._post(event)

    def _return(self, joined: NodeJoined) -> None:
        self._outages[joined.node] -= 1
        if not self._outages[joined.node]:
            self._post(_gone(joined.node))
            self.join(joined)


def _gone(name: str) -> NodeGone:
    return NodeGone(name, f"its node {name} was lost")


def _peak_ns(scenario: Scenario) -> int:
    """When the services together need the most GPUs, after the warm-up."""
    settings = scenario.settings
    curves = [
        (demand_curve(spec, scenario.traffic.get(spec.name), settings.until), spec)
        for arrival in scenario.arrivals
        if isinstance(spec := arrival.spec, ServiceSpec)
    ]
    from_s = settings.warm_up / SECOND
    times_s = np.unique(np.concatenate([[from_s], *(curve[0] for curve, _ in curves)]))
    times_s = times_s[times_s >= from_s]
    total = np.zeros(len(times_s))
    for curve, spec in curves:
        total += np.interp(times_s, *curve) * (spec.gpu.milli if spec.gpu else 1) * spec.nodes.min
    # On a plateau that starts with the run, its first moment would find nothing started yet.
    highest_s = times_s[total >= total.max()]
    return int((highest_s[0] or highest_s[-1] / 2) * SECOND)
