"""Preemption, job throughput, the command line and the idle cost, each beside its floor."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.figures import heading, latencies, row
from harness.live import Live, until

CLOCK = ["date", "+%s.%N"]
PREEMPTIONS = 100
JOBS = 1000
IDLE_S = 20


def preemption(live: Live) -> None:
    client = live.client
    for number in range(11):
        live.submit(f"low-{number}", ["sleep", "600"], gpu=8)
    delays, floor = [], []
    for _ in range(PREEMPTIONS):
        until(lambda: client.describe("low-0").state == "running")
        sent = time.time()
        job = client.submit({"name": "high", "run": CLOCK, "gpu": 8, "priority": 1})
        client.wait(job.id)
        delays.append(float(live.log(job.id)) - sent)
        sent = time.time()
        floor.append(float(subprocess.check_output(CLOCK)) - sent)
    heading("From the call to the job's first instruction")
    latencies("API call, a victim to evict and ten jobs queued", delays)
    latencies("starting the same program directly", floor)


def command_line(live: Live) -> None:
    def timed(*command: str) -> float:
        began = time.monotonic()
        subprocess.run([sys.executable, *command], env=live.env, check=True, capture_output=True)
        return time.monotonic() - began

    heading("The command line")
    latencies("tidelane ps", [timed("-m", "tidelane", "ps") for _ in range(20)])
    latencies("an empty Python program", [timed("-c", "") for _ in range(20)])


def throughput(live: Live) -> None:
    client = live.client
    for workload in client.workloads():
        client.wait(client.cancel(workload.id).id)
    began = time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        spec = {"name": "trivial", "run": ["true"], "gpu": 1}
        jobs = list(pool.map(lambda _: client.submit(spec), range(JOBS)))
    until(lambda: not client.workloads(), within=120)
    took_s = time.monotonic() - began
    assert all(client.wait(job.id).state == "succeeded" for job in jobs)
    began = time.monotonic()
    for _ in range(JOBS):
        subprocess.run(["true"], check=True)
    heading("Trivial jobs a second")
    row("one-GPU jobs, each by its own API call, until all end", f"{JOBS / took_s:.0f}")
    row("starting the same program directly", f"{JOBS / (time.monotonic() - began):.0f}")


def idle(live: Live) -> None:
    up = psutil.Process(live.processes["up"].pid)
    processes = [up, *up.children(recursive=True)]
    before_s = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(IDLE_S)
    used_s = sum(sum(process.cpu_times()[:2]) for process in processes) - before_s
    heading(f"An idle `tidelane up`, {len(processes)} processes")
    row("share of one core", f"{used_s / IDLE_S:.1%}")
    row("resident memory, summed", f"{sum(p.memory_info().rss for p in processes) / 1e6:.0f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        live.start("up", "up", "--port=0", "--emulate-gpus=H100:8")
        until(live.client.nodes)
        time.sleep(2)
        for measurement in (idle, preemption, command_line, throughput):
            measurement(live)


if __name__ == "__main__":
    main()
