"""A simulated Azure week: renting against perfect foresight, and powering idle nodes off.

Arguments: `cloud` or `power` for one part, and a number of days from 4 to 7.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.figures import heading, row
from tidelane.sim.results import result_of
from tidelane.sim.runs import prepare
from tidelane.sim.scenario import read_scenario
from tidelane.sim.serving import demand_curve

DAYS = int(next((word for word in sys.argv[1:] if word.isdecimal()), 7))
WEEK = {"type": "simulation", "until": f"{DAYS}d", "warm_up": "1d"}
BOOT_S, COLD_START_S, TICK_S = 300, 60, 5
WATTS = {"idle_watts": 2000, "busy_watts": 10_000, "off_watts": 30}
"""Assumed for a node of eight H100s."""


def service():
    traffic = Path(os.environ["TIDELANE_REFERENCE"], "data/traffic/azure2024_code_hourly.csv")
    return {
        "type": "service",
        "name": "chat",
        "gpu": 1,
        "gpu_memory": "40GiB",
        "replicas": "1..256",
        "offload": "vllm",
        "simulate": {"traffic": str(traffic), "peak_replicas": 200},
    }


def nodes(count):
    return {"type": "node", "name": "dgx", "count": count, "gpu": "H100:8", **WATTS}


def play(*specs):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "week.yaml")
        path.write_text("\n---\n".join(map(json.dumps, (WEEK, service(), *specs))))
        scenario = read_scenario([path])
    began = time.process_time()
    simulation = prepare(scenario)
    simulation.run()
    row("  CPU time of the simulation", f"{time.process_time() - began:.0f} s")
    return result_of(simulation, "tidal"), scenario


def nodes_needed(scenario, owned_gpus=0, ahead_s=0):
    """Whole nodes at each tick after the warm-up, for one who knows the traffic."""
    settings, spec = scenario.settings, scenario.arrivals[0].spec
    curve = demand_curve(spec, scenario.traffic["chat"], settings.until)
    times_s = np.arange(settings.warm_up / 1e9, settings.until / 1e9, TICK_S)
    leads = range(0, ahead_s + 1, 30)
    demand = np.max([np.interp(times_s + lead, *curve) for lead in leads], axis=0)
    return np.ceil(np.maximum(np.ceil(demand) - owned_gpus, 0) / 8)


def cloud():
    heading("128 owned GPUs and a cloud pool with a five-minute boot (simulated)")
    pool = {"type": "pool", "name": "burst", "provider": "ec2", "gpu": "H100:8", "nodes": "0..16"}
    result, scenario = play(nodes(16), pool | {"price": 6.88})
    rented = result.extras["rented_gpu_hours"]
    row("  Unserved demand", f"{result.unserved:.4%}")
    row("  Rented", f"{rented:.0f} GPU-hours in {result.extras['node_starts']} instances")
    for name, ahead_s in (("pays for boots", BOOT_S + COLD_START_S), ("needs no boot", 0)):
        ideal = nodes_needed(scenario, 128, ahead_s).sum() * 8 * TICK_S / 3600
        row(
            f"  Against perfect foresight that {name}",
            f"{rented / ideal - 1:+.1%} ({ideal:.0f})",
        )


def power():
    heading("Inference alone on 256 GPUs (simulated, with assumed watts)")
    row("Always on", "")
    always, scenario = play(nodes(32))
    row("  Unserved demand", f"{always.unserved:.4%}")
    row("  Energy", f"{always.extras['energy_kwh']:.0f} kWh")
    idle_hours = (32 - nodes_needed(scenario)).sum() * TICK_S / 3600
    idle_kwh = idle_hours * WATTS["idle_watts"] / 1000
    row("  Of that, in nodes that demand does not need", f"{idle_kwh:.0f} kWh")
    bmc = {f"dgx-{n}": f"ipmi://bmc-{n}" for n in range(32)}
    for reserve in (0, 1):
        row(f"Powered off when idle, reserve: {reserve}", "")
        pool = {"type": "pool", "name": "lab", "provider": "hosts", "bmc": bmc, "reserve": reserve}
        result, _ = play(nodes(32), pool)
        saved = always.extras["energy_kwh"] - result.extras["energy_kwh"]
        row("  Unserved demand", f"{result.unserved:.4%}")
        row("  Saved", f"{saved:.0f} kWh, {saved / idle_kwh:.1%} of the idle nodes' energy")
        row(
            "  Power-ons for each node and day",
            f"{result.extras['node_starts'] / 32 / (DAYS - 1):.2f}",
        )


if __name__ == "__main__":
    for part in (cloud, power):
        if part.__name__ in sys.argv or not {"cloud", "power"} & set(sys.argv):
            part()
