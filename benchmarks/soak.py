"""Keep one server busy with many nodes and a stream of jobs, and watch its memory and latency."""

import argparse
import os
import tempfile
import time
from collections import deque

import numpy as np
import psutil

from benchmarks.figures import heading, row
from harness import crowd
from harness.live import Live

JOBS_PER_S = 5
WINDOWS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--nodes", type=int, default=1000)
    options = parser.parse_args()
    window_s = options.minutes * 60 / WINDOWS
    with tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        live.start("server", "server", "--port=0")
        crowd.join(live, options.nodes)
        client, server = live.client, psutil.Process(live.processes["server"].pid)
        job = {"name": "soak", "run": "true", "gpu": 4}
        first = [{**job, "type": "job", "name": f"first-{n}"} for n in range(options.nodes)]
        running = deque(applied.id for applied in client.apply(first))
        heading(f"{options.nodes} nodes, as many jobs, and {JOBS_PER_S} more a second in turn")
        for window in range(1, WINDOWS + 1):
            began_s, cpu_s, delays_s = time.monotonic(), sum(server.cpu_times()[:2]), []
            while (sent_s := time.monotonic()) < began_s + window_s:
                running.append(client.submit(job).id)
                delays_s.append(time.monotonic() - sent_s)
                client.cancel(running.popleft())
                time.sleep(max(sent_s + 1 / JOBS_PER_S - time.monotonic(), 0))
            p50, p99 = np.percentile(delays_s, [50, 99]) * 1000
            share = (sum(server.cpu_times()[:2]) - cpu_s) / window_s
            silent = sum(node.state == "silent" for node in client.nodes())
            row(
                f"minute {window * window_s / 60:.1f}: {server.memory_info().rss / 1e6:.0f} MB, "
                f"{share:.0%} of a core, {silent} silent, load {os.getloadavg()[0]:.0f}",
                f"submit p50 {p50:.1f} ms, p99 {p99:.1f} ms",
            )


if __name__ == "__main__":
    main()
