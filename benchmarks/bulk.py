"""How long other calls and hand-overs wait while 100,000 jobs are submitted and cancelled.

A real server with its journal, and an agent with one emulated GPU. One thread calls the API over
and over. Another keeps evicting a job for an urgent one, and times that from when the call was due
to the urgent job's first instruction. The released commit goes through the same. Its sources come
from git, or from a checkout whose path is the argument.
"""

import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import tidelane
from benchmarks.figures import heading, row
from harness.live import Live, until

RELEASE = "3dfaed1"
JOBS = 100_000
RELEASED_JOBS_ON_ARRAY = 300
"""In the release, an array that waits for an array costs the cube of their size."""
PATIENCE_S = 600
QUIET_S = 5
BETWEEN_HAND_OVERS_S = 0.5
FORGOTTEN_AFTER_S = 65


class Bench:
    def __init__(self, live: Live) -> None:
        self.live = live
        self.client = tidelane.Client(live.access["url"], live.access["token"], timeout=PATIENCE_S)
        live.submit("low", ["sleep", "3600"], gpu=1)

    def call(self) -> float:
        time.sleep(0.01)
        began = time.monotonic()
        self.client.nodes()
        return time.monotonic() - began

    def hand_over(self) -> float:
        until(lambda: self.client.describe("low").state == "running", PATIENCE_S)
        time.sleep(max(self._due - time.time(), 0))
        job = self.client.submit(
            {"name": "high", "run": ["date", "+%s.%N"], "gpu": 1, "priority": 1}
        )
        self.client.wait(job.id)
        started = float(b"".join(self.client.logs(job.id)))
        due, self._due = self._due, started + BETWEEN_HAND_OVERS_S
        return started - due

    @contextmanager
    def probing(self, name: str) -> Iterator[None]:
        done, began = threading.Event(), time.monotonic()
        self._due = time.time() + BETWEEN_HAND_OVERS_S

        def repeat(probe: Callable[[], float]) -> float:
            longest_s = probe()
            while not done.is_set():
                longest_s = max(longest_s, probe())
            return longest_s * 1000

        with ThreadPoolExecutor() as pool:
            call, hand_over = pool.submit(repeat, self.call), pool.submit(repeat, self.hand_over)
            try:
                yield
            finally:
                done.set()
            took_s = time.monotonic() - began
        row(name, f"{call.result():6.0f} ms {hand_over.result():7.0f} ms {took_s:7.1f} s")

    def submit(self, size: int, **fields: object) -> str:
        """An array that never gets the GPU. Returns its id once its last job has been made."""
        spec = {"name": "sweep", "run": "true", "gpu": 1, "priority": -1, "array": size}
        array = self.client.submit(spec | fields).array or ""
        self._until(lambda: self.client.describe(f"{array}.{size - 1}").events)
        return array

    def cancel(self, id_: str, last_array: str, size: int) -> None:
        self.client.cancel(id_)
        self._until(lambda: self.client.describe(f"{last_array}.{size - 1}").finished)

    def _until(self, condition: Callable[[], object]) -> None:
        until(lambda: time.sleep(0.2) or condition(), PATIENCE_S)


def measure(title: str, source: Path, on_array: int) -> None:
    with tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        live.env["PYTHONPATH"] = str(source)
        bench = Bench(live.up("H100:1", gateway=False))
        heading(title)
        row("the longest wait of", "   a call  hand-over     in all")
        with bench.probing("nothing else going on"):
            time.sleep(QUIET_S)
        with bench.probing(f"submitting {JOBS:,} jobs"):
            array = bench.submit(JOBS)
        with bench.probing("cancelling them"):
            bench.cancel(array, array, JOBS)
        with bench.probing("forgetting them"):
            time.sleep(FORGOTTEN_AFTER_S)
        first = bench.submit(on_array)
        with bench.probing(f"submitting {on_array:,} jobs that wait for as many"):
            second = bench.submit(on_array, after_any=first)
        third = bench.submit(JOBS, after=f"{first}.{on_array - 1}")
        with bench.probing(f"cancelling those awaited, and so {JOBS:,} dependents"):
            bench.cancel(first, third, JOBS)
        assert not bench.client.describe(second).finished


def main() -> None:
    root = Path(__file__).parents[1]
    measure("This version", root / "src", JOBS)
    with tempfile.TemporaryDirectory() as folder:
        if not sys.argv[1:]:
            archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=root)
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        checkout = Path(sys.argv[1] if sys.argv[1:] else folder).absolute()
        measure(f"Release {RELEASE}", checkout / "src", RELEASED_JOBS_ON_ARRAY)


if __name__ == "__main__":
    main()
