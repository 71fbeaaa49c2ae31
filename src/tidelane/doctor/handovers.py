"""Timing one hand-over at a time, each beside its baseline: a pause, an offload and a wake."""

import random
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import median

from tidelane.doctor import nvidia, programs, rig
from tidelane.doctor.check import Context, Measurement
from tidelane.doctor.rig import SERVICE, TRAINER, Rig
from tidelane.model.errors import TidelaneError
from tidelane.model.units import GIB, format_size

TRAINER_GIB, MODEL_GIB = 32, 14
SMALL_GRANT_GIB = 4
LARGE_SHARE = 0.6
"""Of a card. Two workloads with this much do not fit together, and one fits beside a replica."""
MIN_FREED_SHARE = 0.75
PIN_WITHIN_S = 30
MIN_SAMPLES_FOR_P99 = 100


def spread(seconds: Sequence[float]) -> str:
    ms = sorted(each * 1000 for each in seconds)
    tail = f"p99 {ms[len(ms) * 99 // 100]:.1f}" if len(ms) >= MIN_SAMPLES_FOR_P99 else ""
    return f"p50 {median(ms):.1f} ms, {tail or f'max {ms[-1]:.1f}'} ms (n={len(ms)})"


def start_small_replica(cluster: Rig, **fields: object) -> str:
    url = cluster.serve(gpu_memory=cluster.share(0.1, least_gib=4), **fields)
    cluster.await_replicas(1)
    cluster.ask(f"{url}/once")
    return url


def pause(context: Context, requests: int, steps: int) -> None:
    with rig.start(context) as cluster:
        url, step_s = start_small_replica(cluster), {}
        for name, method, target in (
            ("Paced", "torch", "10 ms at p50, 25 ms at p99"),
            ("Baseline, SIGSTOP alone", "none", ""),
        ):
            sizes = {"gpu_memory": cluster.share(LARGE_SHARE), "offload": method}
            cluster.train("transformer", "train", f"--batch={cluster.batch_size(96)}", **sizes)
            cluster.await_steps(8)  # The agent turns pacing on within a few steps.
            ends = cluster.await_steps(steps)
            step_s[method] = (ends[-1] - ends[0]) / (len(ends) - 1)
            answers = []
            for _ in range(cluster.rounds(requests)):
                time.sleep(random.uniform(0.3, 0.45))  # So that the GPU's queue fills again.
                answers.append(cluster.ask(f"{url}/until-quiet"))
            cluster.require_no_eviction()
            cluster.until(lambda: cluster.trainer().pauses)
            context.note(f"{name}: job stopped in {spread([a.arrived for a in answers])}")
            context.note(f"{name}: solo speed in {spread([a.began for a in answers])}", target)
            cluster.client.wait(cluster.client.cancel(TRAINER).id)
        paced, plain = step_s["torch"], step_s["none"]
        context.note(
            f"A step takes {paced * 1000:.1f} ms paced and {plain * 1000:.1f} ms not: "
            f"{paced / plain - 1:+.1%}",
            "at most +2%",
        )


def offload(
    context: Context,
    method: str,
    rounds: int,
    full_gib: float = TRAINER_GIB,
    env: Mapping[str, str] | None = None,
) -> None:
    """The first run of `torch` is the baseline of the others, and has a plain copy as its own."""
    if method == "driver":
        nvidia.load_checkpoint_api()
    with rig.start(context) as cluster:
        gib = cluster.gib(full_gib)
        grant = cluster.share(LARGE_SHARE)
        if method == "driver":  # It books its whole grant in host memory, or else is evicted.
            grant = cluster.share(0, least_gib=gib + SMALL_GRANT_GIB)
        fields = {"gpu_memory": grant, "offload": method, "env": env or {}}
        cluster.train("transformer", "train", f"--gib={gib}", "--waits", **fields)
        if method != "driver" and context.card:
            _watch_pinning(context, cluster, gib)
        size = format_size(round(gib * GIB))
        out_s, back_s = [], []
        for _ in range(1 + cluster.rounds(rounds)):
            held_mib, sent = cluster.used_mib(), time.monotonic()
            cluster.offload()
            out_s.append(time.monotonic() - sent)
            left_mib = _await_free_memory(cluster, held_mib, gib)
            back_s.append(cluster.restore())
        rate = gib / median(out_s[1:])
        context.note(f"{size} out in {spread(out_s[1:])}: {rate:.2f} GiB/s")
        context.note(f"Back and training in {spread(back_s[1:])}")
        context.note(f"The first offload, not counted above, took {out_s[0] * 1000:.0f} ms")
        if left_mib is not None:
            context.note(f"Left on the card: {format_size(left_mib)}")
        cluster.finish()
    if method == "torch" and not env:
        context.publish(Measurement("torch_gib", gib))
        context.publish(Measurement("torch_gib_per_s", rate))
        link = float(programs.run(context, "probes", "copy", f"--gib={gib / 16}"))
        context.note(
            f"Baseline, a plain pinned copy: {link:.2f} GiB/s. The offload has {rate / link:.0%}",
            "80%",
        )
    elif baseline := context.earlier.get("torch_gib_per_s"):
        baseline_gib = context.earlier["torch_gib"]
        size = format_size(round(baseline_gib * GIB))
        context.note(
            f"Beside offload: torch, which moved {size} at {baseline:.2f} GiB/s, "
            f"{baseline / rate:.1f} times this rate",
            "20 times" if method == "driver" and gib == baseline_gib else "",
        )


def _watch_pinning(context: Context, cluster: Rig, gib: float) -> None:
    """The job pins host memory before it is needed, and the node books what it has pinned."""
    deadline_s = time.monotonic() + PIN_WITHIN_S

    def pinned() -> bool:
        return cluster.client.nodes()[0].memory_booked_mib >= 0.95 * gib * GIB

    cluster.until(lambda: pinned() or time.monotonic() > deadline_s)
    cluster.await_steps(2)  # With `vmm` one step waits for all the pinning, and has yet to end.
    ends = cluster.steps()
    took = f"{ends[-1] - ends[0]:.1f} s" if pinned() else f"over {PIN_WITHIN_S} s"
    gaps = [later - earlier for earlier, later in pairwise(ends)]
    context.note(
        f"Pinning ahead took {took}. The slowest step meanwhile took {max(gaps) * 1000:.0f} ms, "
        f"and the median {median(gaps) * 1000:.0f} ms"
    )


def _await_free_memory(cluster: Rig, held_mib: int | None, gib: float) -> int | None:
    """What is left on a real card, once NVML agrees that the state is off it."""
    if held_mib is None:
        return None
    deadline_s = time.monotonic() + 2
    while held_mib - (left_mib := cluster.used_mib() or 0) < MIN_FREED_SHARE * gib * GIB:
        if time.monotonic() > deadline_s:
            raise TidelaneError(
                f"The job is offloaded, yet NVML shows {format_size(left_mib)} of its "
                f"{format_size(held_mib)} still on the card."
            )
        time.sleep(0.01)
    return left_mib


def wake(context: Context, rounds: int, cold_rounds: int) -> None:
    with rig.start(context) as cluster:
        model, trainer = (
            format_size(round(cluster.gib(n) * GIB)) for n in (MODEL_GIB, TRAINER_GIB)
        )
        context.note(f"A request to a {model} model, whose GPU is under a trainer with {trainer}")
        asleep = _time_requests(cluster, "torch", 1 + cluster.rounds(rounds))[1:]
        context.note(f"Offload and wake: answered in {spread(asleep)}", "1500 ms")
        cluster.finish()
        cluster.clear()
        cold = _time_requests(cluster, "none", cluster.rounds(cold_rounds))
        context.note(f"Baseline, evict and cold start: answered in {spread(cold)}")
        context.note(f"Waking is {median(cold) / median(asleep):.1f} times as fast", "10 times")


def _time_requests(cluster: Rig, method: str, count: int) -> list[float]:
    fields = {"gpu_memory": cluster.share(LARGE_SHARE), "offload": method}
    # The long deadline keeps a slow offload from becoming an eviction, so that it is measured.
    scaling = {"replicas": "0..1", "idle_timeout": "1s", "deadline": "2m"}
    url = cluster.serve(f"--gib={cluster.gib(MODEL_GIB)}", **scaling, **fields)
    if method == "torch":
        cluster.ask(f"{url}/once")
    cluster.train("transformer", "train", f"--gib={cluster.gib(TRAINER_GIB)}", "--waits", **fields)
    waits = []
    for _ in range(count):
        cluster.await_replicas(0)
        cluster.await_steps(10)
        if method == "torch" and not cluster.is_offloaded(SERVICE):
            said = programs.cause(cluster.log(SERVICE))
            raise TidelaneError(f"The idle replica was stopped, not put to sleep: {said}")
        waits.append(cluster.ask(f"{url}/once").returned)
    if method == "torch":
        cluster.require_no_eviction()
    return waits
