"""The core under test, with agents that do as they are told at once."""

from itertools import count

from tidelane.core.engine import Engine
from tidelane.core.explain.status import status_of
from tidelane.core.explain.why import explain
from tidelane.core.invariants import check_invariants
from tidelane.core.state.node_specs import overlay
from tidelane.model import events
from tidelane.model.errors import TidelaneError
from tidelane.model.hardware import Hardware
from tidelane.model.reports import Demand, Status
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.states import STAGE_RESOURCES, Goal, Phase, Stage
from tidelane.model.units import SECOND, parse_duration

_PHASES = {
    Goal.RUN: Phase.RUNNING,
    Goal.PAUSE: Phase.PAUSED,
    Goal.OFFLOAD: Phase.OFFLOADED,
    Goal.STOP: Phase.EXITED,
}
_AT_REST = {Stage.NOMINATED, Stage.RUNNING, Stage.USER_PAUSED, Stage.PAUSED, Stage.OFFLOADED}
_AT_REST |= {Stage.RESTORE_PENDING, Stage.UNPAUSE_PENDING}


def node(name, gpus=8, model="H100", **fields):
    fields = {"cpu": 128, "memory": "2TiB", **fields}
    spec = parse_spec({"type": "node", "name": name, "gpu": f"{model}:{gpus}", **fields})
    return events.NodeJoined(name, overlay(Hardware(), spec))


def job(name, gpus=1, **fields):
    return {"type": "job", "name": name, "gpu": gpus, **fields}


def service(name, gpus=1, **fields):
    return {"type": "service", "name": name, "gpu": gpus, **fields}


def queue(name, **fields):
    return {"type": "queue", "name": name, **fields}


class Cluster:
    def __init__(self, *nodes):
        self.engine = Engine()
        self.now = SECOND
        self.timeline = []
        self.ignoring = set()
        """Names of workloads whose agents carry out no order until they leave this set."""
        self._ids = count()
        self._last = {}
        self.send(*nodes)

    @property
    def state(self):
        return self.engine.state

    def send(self, *sent):
        """One step with these events, then more until the agents have nothing left to do."""
        answers = self.step(*sent).answers
        for _ in range(1000):
            if not (reports := self._obey()):
                break
            self.step(*reports)
        else:
            raise AssertionError("the cluster does not settle")
        for answer in answers:
            if isinstance(answer, TidelaneError):
                raise answer
        return answers

    def step(self, *sent):
        decision = self.engine.step(self.now, sent)
        self.timeline += decision.timeline
        self._last |= {workload.name: workload for workload in self.state.workloads.values()}
        check_invariants(self.state)
        return decision

    def submit(self, *specs, owner="ada", **flags):
        submissions = tuple(events.Submission(parse_spec(s), f"w{next(self._ids)}") for s in specs)
        return self.send(events.Apply(owner, submissions, **flags))[0]

    def run(self, *specs, **flags):
        """Submit workloads that are to set the scene, and so must start."""
        self.submit(*specs, **flags)
        names = {spec["name"] for spec in specs if spec["type"] in ("job", "service")}
        assert names <= self.running, {name: self.reason(name) for name in names - self.running}

    def finish(self, name, exit_code=0, **facts):
        self.report(name, Phase.EXITED, exit_code=exit_code, **facts)

    def report(self, name, phase=Phase.RUNNING, **facts):
        self.send(*(self._status(a, phase, **facts) for a in self.allocations(name)))

    def cancel(self, name):
        self.send(events.Cancel(self.workload(name).id))

    def demand(self, name, requests):
        self.send(events.DemandSeen(name, (Demand(self.workload(name).id, requests, requests),)))

    def wait(self, duration):
        until = self.now + parse_duration(duration)
        while self.now < until:
            self.now = min(max(self.engine.next_step_ns, self.now + 1), until)
            self.send()

    def restart(self):
        self.engine = Engine(self.state.records())
        self.send()

    def workload(self, name):
        return self._last[name]

    def allocations(self, name):
        return self.state.members(self.workload(name).id)

    def gpus(self, name):
        return {
            a.node: list(a.devices)
            for a in self.allocations(name)
            if STAGE_RESOURCES[a.stage].now.compute
        }

    def state_of(self, name):
        return status_of(self.state, self.workload(name))[0]

    def reason(self, name):
        return status_of(self.state, self.workload(name))[1]

    def why(self, name):
        return explain(self.state, self.workload(name))

    def noticed(self, event):
        return [notice.name for notice in self.timeline if notice.event == event]

    @property
    def evicted(self):
        return self.noticed("evicted")

    @property
    def running(self):
        return {name for name in self._last if self.gpus(name) and self.state_of(name) == "running"}

    def _obey(self):
        return [
            self._status(
                a,
                _PHASES[STAGE_RESOURCES[a.stage].goal],
                stopped=STAGE_RESOURCES[a.stage].goal is Goal.STOP,
            )
            for a in self.state.allocations.values()
            if a.stage not in _AT_REST and not self.state.nodes[a.node].silent
            if self.state.workloads[a.workload].name not in self.ignoring
        ]

    def _status(self, allocation, phase, **facts):
        facts = {"can_offload": allocation.can_offload, **facts}
        status = Status(allocation.id, phase, allocation.order, **facts)
        return events.Observed(allocation.node, (status,))
