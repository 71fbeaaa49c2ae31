"""Time and memory at a usual size of input, and at ten times that."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.figures import heading, row
from harness import sim
from tidelane.formats.job_traces import read_job_trace
from tidelane.formats.spec_files import read_specs
from tidelane.formats.traffic import read_traffic


def specs(path: Path, count: int) -> object:
    spec = "type: job\nname: j{}\nrun: python train.py\ngpu: H100:2\nenv:\n  SEED: 1\n---\n"
    path.write_text("".join(map(spec.format, range(count))))
    return read_specs([path])


def traffic(path: Path, count: int) -> object:
    path.write_text("time;requests\n" + "".join(f"{60 * n};{n % 97},5\n" for n in range(count)))
    return read_traffic(path)


def trace(path: Path, count: int) -> object:
    path.write_text("submit,duration,gpus\n" + "".join(f"{n},600,8\n" for n in range(count)))
    return read_job_trace(path)


def simulation(path: Path, count: int) -> object:
    jobs = [sim.job(f"j{n}", f"{10 + n % 50}m", gpus=1 << n % 4) for n in range(count)]
    return sim.Run(path.parent, sim.nodes(count=count // 20), *jobs)


CASES = {
    "specs in a file": (specs, 200),
    "rows of traffic": (traffic, 10_000),
    "jobs in a trace": (trace, 20_000),
    "simulated jobs, with 1 node for 20": (simulation, 200),
}


def measured(case: Callable[[Path, int], object], count: int) -> tuple[float, float]:
    """CPU seconds, and the whole process's peak in MB."""
    with tempfile.TemporaryDirectory() as folder:
        case(Path(folder, "input"), 20)
        began_s = time.process_time()
        case(Path(folder, "input"), count)
    return time.process_time() - began_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main() -> None:
    heading("CPU time and peak memory, each in a process of its own")
    for name, (case, usual) in CASES.items():
        for count in (usual, 10 * usual):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                seconds, megabytes = pool.submit(measured, case, count).result()
            row(f"{count} {name}", f"{seconds:.3f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
