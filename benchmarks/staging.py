"""What data costs the scheduler: the same jobs on the same fleet, with data sets and without.

Each job names one of 40 data sets, and a node's cache holds ten. Jobs that name different data are
different classes to the scheduler, so a second baseline has as many classes, by 40 owners. The
fleet starts empty. A job ends every 20 s, and a fetch takes a minute. As in the server, the core
steps when something happens and when it asks to. Times are the CPU time of those steps.
Usage: python -m benchmarks.staging [NODES]
"""

import sys
import time
from random import Random

from benchmarks.figures import heading, latencies, row
from tidelane.core.engine import Engine
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.data import CopiesObserved, CopyStage, CopyStatus
from tidelane.model.events import Apply, Event, NodeJoined, Observed, Submission
from tidelane.model.hardware import Device, Hardware
from tidelane.model.records import Allocation
from tidelane.model.reports import Status
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.states import Phase, Stage
from tidelane.model.units import GIB, MINUTE, SECOND

DATASETS, SITES, JOBS_PER_NODE, ENDINGS = 40, 3, 5, 200
END_EVERY_NS, FETCH_NS = 20 * SECOND, MINUTE
FULL = 0.98


def scene(nodes: int, with_data: bool, owners: int) -> list[Event]:
    random, devices = Random(0), (Device("H100", 80 * GIB),) * 8
    sites = ((("site", f"s{number % SITES}"),) for number in range(nodes))
    fleet = (Hardware(devices, 128_000, 2048 * GIB, labels=s, cache_mib=1024 * GIB) for s in sites)
    events: list[Event] = [NodeJoined(f"n{n}", hardware) for n, hardware in enumerate(fleet)]

    def apply(owner: int, **spec: object) -> None:
        events.append(Apply(f"u{owner}", (Submission(parse_spec(spec), f"w{len(events)}"),)))

    for n in range(DATASETS):
        apply(0, type="dataset", name=f"d{n}", size="100GiB", sources=f"s3://corpus/{n}")
    for number in range(JOBS_PER_NODE * nodes):
        gpus, n = random.choice([1, 2, 8]), random.randrange(DATASETS)
        apply(n % owners, type="job", name=f"j{number}", gpu=gpus, data=[f"d{n}"] * with_data)
    return events


def observed(member: Allocation, phase: Phase) -> Event:
    return Observed(member.node, (Status(member.id, phase, member.order, 0),))


def in_use(state: ClusterState) -> float:
    return sum(len(each.devices) for each in state.allocations.values()) / state.capacity.gpu_count


def play(name: str, events: list[Event]) -> None:
    engine, random = Engine(), Random(1)
    state, filling, full = engine.state, list[float](), list[float]()
    engine.step(SECOND, events)
    next_end_ns, full_ns = state.now + END_EVERY_NS, 0
    while next_end_ns <= SECOND + ENDINGS * END_EVERY_NS:
        full_ns = full_ns or (state.now if in_use(state) >= FULL else 0)
        members, fetches = list(state.allocations.values()), list(state.data.unsettled.values())
        due_ns = (copy.since_ns + FETCH_NS for copy in fetches)
        now_ns = min(next_end_ns, engine.next_step_ns, *due_ns)
        events = [observed(m, Phase.RUNNING) for m in members if m.stage is Stage.STARTING]
        if now_ns == next_end_ns:
            next_end_ns += END_EVERY_NS
            events += (observed(m, Phase.EXITED) for m in random.sample(members, bool(members)))
        events += (
            CopiesObserved(copy.node, (CopyStatus(copy.key, CopyStage.READY, copy.attempt),))
            for copy in fetches
            if copy.since_ns + FETCH_NS <= now_ns
        )
        began_s = time.process_time()
        engine.step(now_ns, events)
        (full if full_ns else filling).append(time.process_time() - began_s)
    if filling:
        latencies(f"{name}: a step while the fleet fills", filling)
    if full:
        row(f"{name}: {FULL:.0%} of GPUs in use after", f"{full_ns // SECOND - 1} s, simulated")
        latencies(f"{name}: a step from then on", full)
    row(f"{name}: GPUs in use at the end", f"{in_use(state):.1%}")


def main() -> None:
    nodes = int(sys.argv[1]) if sys.argv[1:] else 500
    heading(f"{nodes} nodes and {JOBS_PER_NODE * nodes} jobs")
    play("no data", scene(nodes, with_data=False, owners=1))
    play(f"no data, {DATASETS} owners", scene(nodes, with_data=False, owners=DATASETS))
    play("data", scene(nodes, with_data=True, owners=1))


if __name__ == "__main__":
    main()
