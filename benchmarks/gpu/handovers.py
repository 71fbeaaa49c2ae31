"""One hand-over at a time: a pause, an offload, a wake, and what they do to training's result."""

import random
import re
import time
from statistics import median

from benchmarks.figures import heading, latencies, row
from benchmarks.gpu.rig import PATIENCE_S, Rig
from harness.live import until

TRAINER_GIB, MODEL_GIB = 32, 14
FREE_ENOUGH = 0.15


def pause(rig: Rig) -> None:
    url, step_s = rig.service(gpu_memory=rig.share(0.15)), {}
    for name, method in (("SIGSTOP alone", "none"), ("paced", "torch")):
        rig.trainer("--batch=96", gpu_memory=rig.share(0.75), offload=method)
        time.sleep(1)
        ends = rig.steps_on(60)
        step_s[name] = (ends[-1] - ends[0]) / (len(ends) - 1)
        answers = []
        for _ in range(rig.count(200)):
            time.sleep(random.uniform(0.4, 0.6))  # So that the queue fills again.
            answers.append(rig.ask(f"{url}/until-quiet"))
        heading(f"Pause, {name}: from sending a request to")
        latencies("the job stopped", [answer["arrived"] for answer in answers])
        latencies("the first answer", [answer["answered"] for answer in answers])
        latencies("the GPU quiet (target: 10 and 25 ms)", [answer["quiet"] for answer in answers])
        row("a training step", f"{step_s[name] * 1000:.1f} ms")
        rig.client.wait(rig.client.cancel("train").id)
    row(
        "pacing slows training by (target: 2%)",
        f"{step_s['paced'] / step_s['SIGSTOP alone'] - 1:.1%}",
    )


def offload(rig: Rig) -> None:
    gib, free_s = rig.gib(TRAINER_GIB), {}
    link_rate = float(rig.run_outside("copy", f"--gib={rig.gib(4)}"))
    for method, rounds in (("driver", 3), ("torch", 10)):
        rig.trainer(f"--gib={gib}", "--waits", gpu_memory=rig.share(0.75), offload=method)
        # The first round may have to wait for the host memory to be pinned.
        times = [_one_offload(rig) for _ in range(1 + rig.count(rounds))][1:]
        stopped, freed, handed = zip(*times, strict=True)
        heading(
            f"Offload of {gib:g} GiB by {method}: from submitting the job that needs the GPU to"
        )
        if method == "torch":
            latencies("the job stopped and the GPU quiet", stopped)
        latencies("the memory free", freed)
        latencies("the other job running", handed)
        free_s[method] = median(freed)
        rig.clear()
    rate = gib / median(free - stop for stop, free in zip(stopped, freed, strict=True))
    row("the rate of a plain pinned copy", f"{link_rate:.1f} GiB/s")
    row("the offload's share of it (target: 80%)", f"{rate / link_rate:.0%}")
    row(
        "faster than the driver (target: 20 times)",
        f"{free_s['driver'] / free_s['torch']:.1f} times",
    )


def _one_offload(rig: Rig) -> tuple[float, float, float]:
    def is_free() -> bool:
        if memory := rig.devices.memory(0):
            return memory.used_mib < FREE_ENOUGH * rig.card.memory_mib
        return rig.is_offloaded("train")

    sent = time.monotonic()
    rig.push_aside(gpu_memory=rig.share(0.75))
    while not is_free():
        assert time.monotonic() < sent + PATIENCE_S, rig.client.describe("train").reason
        time.sleep(0.002)
    freed = time.monotonic()
    rig.reaches("urgent", "running", PATIENCE_S)
    handed = time.monotonic()
    assert rig.is_offloaded("train"), rig.client.describe("train").reason
    stopped = max(rig.steps()[-1], sent)
    rig.client.cancel("urgent")
    rig.steps_on(5)
    return stopped - sent, freed - sent, handed - sent


def wake(rig: Rig) -> None:
    gib, medians = rig.gib(MODEL_GIB), {}
    for name, method, rounds in (("evict and cold start", "none", 3), ("asleep", "torch", 10)):
        sizes = {"gpu_memory": rig.share(0.6), "offload": method}
        url = rig.service(f"--gib={gib}", replicas="0..1", idle_timeout="1s", **sizes)
        rig.trainer("--waits", **sizes)
        answers = []
        for _ in range(1 + rig.count(rounds)):
            rig.steps_on(30)
            assert rig.is_offloaded("model") == (method == "torch")
            answers.append(rig.ask(f"{url}/once"))
            until(lambda: not rig.client.describe("model").ready, PATIENCE_S)
        heading(f"A {gib:g} GiB model whose GPU is training, {name}: from sending a request to")
        events = rig.client.describe("train").events
        left = [event.took_seconds for event in events if event.event in ("offloaded", "evicted")]
        latencies("the memory free, from the order", left[1:])
        latencies("the replica", [answer["arrived"] for answer in answers[1:]])
        latencies("the answer (target: 1.5 s)", [answer["returned"] for answer in answers[1:]])
        medians[method] = median(answer["returned"] for answer in answers[1:])
        rig.clear()
    row(
        "faster than a cold start (target: 10 times)",
        f"{medians['none'] / medians['torch']:.1f} times",
    )


def bits(rig: Rig) -> None:
    url, share = rig.service(gpu_memory=rig.share(0.15)), rig.share(0.6)
    rig.trainer("--digest", gpu_memory=share, offload="torch")
    for _ in range(rig.count(10)):
        for _ in range(10):
            time.sleep(random.uniform(0.05, 0.1))
            rig.ask(f"{url}/once")
        rig.push_aside(gpu_memory=share)
        rig.reaches("train", "offloaded", PATIENCE_S)
        rig.client.cancel("urgent")
        rig.steps_on(2)
    time.sleep(2)  # Pauses are reported once a second.
    pauses = rig.client.describe("train").pauses
    (rig.folder / "finish").touch()
    job = rig.reaches("train", "succeeded", PATIENCE_S)
    (rig.folder / "finish").unlink()
    [(steps, digest)] = re.findall(r"digest (\d+) (\w+)", rig.log("train"))
    same = digest in rig.run_outside("train", "--digest", f"--steps={steps}")
    offloads = sum(event.event == "offloaded" for event in job.events)
    heading(f"Training for {steps} steps, with {pauses} pauses and {offloads} offloads")
    row("the same bits as an undisturbed run", "yes" if same and not job.restarts else "NO")
