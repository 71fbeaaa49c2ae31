"""The packing experiment of FGD (Weng et al., USENIX ATC 2023), on the real scheduler.

Each pod list is shuffled and then extended by random draws to 130% of the fleet's GPUs. Pods are
placed in that order and never leave. Usage: python -m benchmarks.packing [SEEDS [LIST...]]
"""

import os
import sys
from pathlib import Path
from random import Random
from statistics import mean

from benchmarks.figures import heading, row
from tidelane.formats.pod_lists import Pod, read_nodes, read_pods
from tidelane.sim.packing import pack

LOAD = 1.3
PUBLISHED = {
    "default": (93.08, 95.39),
    "cpu250": (91.45, 93.41),
    "gpushare80": (87.01, 89.31),
    "gpuspec33": (93.09, 94.55),
    "multigpu50": (95.74, 97.18),
}
"""The percent of GPUs that best fit and FGD allocate."""


def milli_of(pod: Pod) -> int:
    return pod.spec.gpu.milli if pod.spec.gpu else 0


def arrivals(pods: list[Pod], capacity_milli: int, random: Random) -> list[Pod]:
    order = random.sample(pods, len(pods))
    total = sum(map(milli_of, order))
    while total > LOAD * capacity_milli:
        total -= milli_of(order.pop(random.randrange(len(order))))
    while total + milli_of(drawn := random.choice(pods)) <= LOAD * capacity_milli:
        order.append(drawn)
        total += milli_of(drawn)
    return order


def main() -> None:
    folder = Path(os.environ["TIDELANE_REFERENCE"]) / "data" / "packing"
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 10)
    nodes = read_nodes(folder / "openb_node_list_gpu_node.csv")
    capacity_milli = 1000 * sum(len(hardware.devices) for hardware in nodes.values())
    heading(f"GPUs allocated, and multi-GPU pods placed by 90% load; mean of {len(seeds)} seeds")
    for name in sys.argv[2:] or PUBLISHED:
        pods = read_pods(folder / f"openb_pod_list_{name}.csv")
        runs = [pack(nodes, arrivals(pods, capacity_milli, Random(seed))) for seed in seeds]
        allocated = mean(run.allocation for run in runs)
        placed = mean(run.multi_gpu_placed for run in runs)
        peers = " (published: best fit {}%, FGD {}%)".format(*PUBLISHED[name])
        row(name + peers, f"{allocated:.2%}, {placed:.1%}")


if __name__ == "__main__":
    main()
