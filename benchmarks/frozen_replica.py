"""One of three replicas is frozen under steady traffic. How many requests are still answered?

A job shares the GPUs, so requests are packed, and the frozen replica is the one that had them all.
"""

import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.figures import heading, row
from harness.chatting import RUN, steady_traffic
from harness.live import Live, is_gone, until

PER_SECOND = 10
MINUTE = 60 * PER_SECOND
CALLER_TIMEOUT_S = 9


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Live(folder) as live,
        ThreadPoolExecutor() as pool,
    ):
        spec = {"run": RUN, "auth": False, "concurrency": 64, "gpu": 1, "gpu_memory": "45GiB"}
        url = live.up("H100:3").serve(ready=3, replicas=3, **spec) + "/?first=0.1&gap=0.05"
        live.sleeper("train", gpu=3, gpu_memory="30GiB")
        frozen = steady_traffic(url, PER_SECOND, 5, CALLER_TIMEOUT_S)[-1]

        heading(f"One of three replicas is frozen, at {PER_SECOND} requests a second")
        os.kill(frozen, signal.SIGSTOP)
        began_s = time.monotonic()
        traffic = pool.submit(steady_traffic, url, PER_SECOND, 120, CALLER_TIMEOUT_S)
        until(lambda: is_gone(frozen), within=120)
        until(lambda: live.client.describe("echo").ready == 3)
        replaced_s = time.monotonic() - began_s

        answers = traffic.result()
        for name, minute in (("first", answers[:MINUTE]), ("second", answers[MINUTE:])):
            row(f"answered in the {name} minute", f"{MINUTE - minute.count(None)} of {MINUTE}")
        row("until three replicas were ready again", f"{replaced_s:.0f} s")


if __name__ == "__main__":
    main()
