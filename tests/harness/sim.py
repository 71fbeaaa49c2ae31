"""Scenarios written as a test reads them, played by the simulator."""

import io
import json

from tidelane.sim.event_log import EventLog
from tidelane.sim.modes import Mode
from tidelane.sim.runs import simulate
from tidelane.sim.scenario import read_scenario


def nodes(name="a", gpus=8, **fields):
    return {"type": "node", "name": name, "gpu": f"H100:{gpus}", **fields}


def job(name, duration, gpus=1, simulate=None, **fields):
    facts = {"duration": duration, **(simulate or {})}
    return {"type": "job", "name": name, "gpu": gpus, "simulate": facts, **fields}


def service(folder, name, points, simulate=None, **fields):
    """`points` are seconds and replicas' worth of demand."""
    (folder / f"{name}.csv").write_text("".join(f"{t},{value}\n" for t, value in points))
    facts = {"traffic": f"{name}.csv", **(simulate or {})}
    fields = {"gpu": 1, "concurrency": 1, "replicas": "1..64", **fields}
    return {"type": "service", "name": name, "simulate": facts, **fields}


def settings(**fields):
    return {"type": "simulation", **fields}


def scenario(folder, *specs):
    (folder / "scenario.yaml").write_text("\n---\n".join(map(json.dumps, specs)))
    return read_scenario([folder / "scenario.yaml"])


class Run:
    def __init__(self, folder, *specs, mode="tidal"):
        log = io.BytesIO()
        self.result = simulate(scenario(folder, *specs), Mode(mode), EventLog(log))
        self.events = [json.loads(line) for line in log.getvalue().splitlines()]

    def story(self, name):
        return [event["event"] for event in self.events if event["workload"] == name]

    def times(self, name, what):
        return [e["time_s"] for e in self.events if (e["workload"], e["event"]) == (name, what)]
