"""What data costs the scheduler: the same jobs on the same full fleet, with data sets and without.

Each job names one of 40 data sets, and a node's cache holds ten. A job ends every 20 s, and a fetch
takes a minute. Times are the CPU time of the core's steps.
Usage: python -m benchmarks.staging [NODES]
"""

import sys
import time
from random import Random

from benchmarks.figures import heading, latencies, row
from tidelane.core.engine import Engine
from tidelane.model.data import CopiesObserved, CopyStage, CopyStatus
from tidelane.model.events import Apply, Event, NodeJoined, Observed, Submission
from tidelane.model.hardware import Device, Hardware
from tidelane.model.records import Allocation
from tidelane.model.reports import Status
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.states import Phase, Stage
from tidelane.model.units import GIB, MINUTE, SECOND

DATASETS, SITES, JOBS_PER_NODE, ENDINGS = 40, 3, 5, 200


def scene(nodes: int, with_data: bool) -> list[Event]:
    random, devices = Random(0), (Device("H100", 80 * GIB),) * 8
    specs: list[dict[str, object]] = [
        {"type": "dataset", "name": f"d{n}", "size": "100GiB", "sources": f"s3://corpus/{n}"}
        for n in range(DATASETS)
    ]
    for number in range(JOBS_PER_NODE * nodes):
        gpus, data = random.choice([1, 2, 8]), [f"d{random.randrange(DATASETS)}"] * with_data
        specs.append({"type": "job", "name": f"j{number}", "gpu": gpus, "data": data})
    sites = ((("site", f"s{number % SITES}"),) for number in range(nodes))
    fleet = (Hardware(devices, 128_000, 2048 * GIB, labels=s, cache_mib=1024 * GIB) for s in sites)
    return [
        *(NodeJoined(f"n{number}", hardware) for number, hardware in enumerate(fleet)),
        Apply("ada", tuple(Submission(parse_spec(s), f"w{n}") for n, s in enumerate(specs))),
    ]


def observed(member: Allocation, phase: Phase) -> Event:
    return Observed(member.node, (Status(member.id, phase, member.order, 0),))


def play(nodes: int, with_data: bool) -> None:
    engine, random, seconds = Engine(), Random(1), list[float]()
    state = engine.state
    engine.step(SECOND, scene(nodes, with_data))
    for _ in range(ENDINGS):
        members = list(state.allocations.values())
        events = [observed(m, Phase.RUNNING) for m in members if m.stage is Stage.STARTING]
        events += (observed(m, Phase.EXITED) for m in random.sample(members, min(len(members), 1)))
        events += (
            CopiesObserved(copy.node, (CopyStatus(copy.key, CopyStage.READY, copy.attempt),))
            for copy in state.data.unsettled.values()
            if copy.since_ns + MINUTE <= state.now
        )
        began_s = time.process_time()
        engine.step(state.now + 20 * SECOND, events)
        seconds.append(time.process_time() - began_s)
    name = "with data" if with_data else "without data"
    latencies(f"a step, {name}", seconds)
    held = sum(len(member.devices) for member in state.allocations.values())
    row(f"GPUs in use at the end, {name}", f"{held / (8 * nodes):.1%}")


def main() -> None:
    nodes = int(sys.argv[1]) if sys.argv[1:] else 500
    heading(f"{nodes} nodes and {JOBS_PER_NODE * nodes} jobs")
    for with_data in (False, True):
        play(nodes, with_data)


if __name__ == "__main__":
    main()
