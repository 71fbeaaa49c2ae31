"""Checks that hand-overs lose no work and change no result."""

import json
import random
import re
import subprocess
import sys
import time

from tidelane.doctor import programs, rig
from tidelane.doctor.check import Context
from tidelane.doctor.handovers import SMALL_GRANT_GIB, start_small_replica
from tidelane.doctor.rig import TRAINER
from tidelane.model.errors import TidelaneError
from tidelane.model.units import counted


def bits(context: Context, offloads: int, pauses_between: int) -> None:
    with rig.start(context) as cluster:
        url, grant = start_small_replica(cluster), cluster.share(0, least_gib=SMALL_GRANT_GIB + 1)
        cluster.train("transformer", "train", "--digest", gpu_memory=grant, offload="torch")
        for _ in range(cluster.rounds(offloads)):
            for _ in range(cluster.rounds(pauses_between)):
                time.sleep(random.uniform(0.05, 0.1))
                cluster.ask(f"{url}/once")
            cluster.offload()
            cluster.restore()
        pauses = cluster.until(lambda: cluster.trainer().pauses)
        [(steps, digest)] = re.findall(r"digest (\d+) (\w+)", cluster.finish())
    history = f"{steps} steps, {counted(pauses, 'pause')} and {cluster.rounds(offloads)} offloads"
    if digest not in programs.run(context, "transformer", "train", "--digest", f"--steps={steps}"):
        raise TidelaneError(f"After {history}, the weights differ from an undisturbed run's.")
    context.note(f"After {history}, the weights equal an undisturbed run's to the bit.")


def stack(
    context: Context,
    name: str,
    method: str = "torch",
    full_gib: float = 0,
    may_refuse: bool = False,
) -> None:
    """With `may_refuse`, an eviction passes too: the program holds addresses that would move."""
    with rig.start(context) as cluster:
        gib = cluster.gib(full_gib)
        grant = cluster.share(0, least_gib=SMALL_GRANT_GIB + 5 * gib)
        cluster.train("stacks", name, f"--gib={gib}", gpu_memory=grant, offload=method)
        if not may_refuse:
            cluster.offload()
        elif not cluster.preempt():
            context.note(f"It was safely evicted instead: {cluster.eviction()}")
            return
        cluster.restore()
        cluster.finish()
    context.note("After an offload, the weights equal an undisturbed run's to the bit.")


def stop_while_offloaded(context: Context) -> None:
    with rig.start(context) as cluster:
        grant = cluster.share(0, least_gib=SMALL_GRANT_GIB)
        cluster.train("stacks", "eager", gpu_memory=grant, offload="torch", grace="30s")
        cluster.offload()
        cluster.client.wait(cluster.client.cancel(TRAINER).id)
        if not (context.folder / "checkpoint.pt").exists():
            raise TidelaneError(f"It did not save: {programs.cause(cluster.log(TRAINER))}")
    steps = int(programs.run(context, "stacks", "eager", "--verify"))
    context.note(f"Stopped while offloaded, it saved the right weights of step {steps}.")


def demo(context: Context) -> None:
    command = [sys.executable, "-P", "-m", "tidelane", "demo", "--json"]
    seconds = 20 if context.card else 6
    done = subprocess.run(
        [*command, f"--seconds={seconds}"], capture_output=True, text=True, check=False
    )
    print(done.stdout, done.stderr)
    if done.returncode:
        raise TidelaneError(programs.cause(done.stderr))
    figures = json.loads(done.stdout)
    context.note(
        "Requests: {requests}, {failed_requests} failed. Pauses: {pauses}. Offloads: {offloads}. "
        "Evictions: {evictions}. Steps lost: {lost_steps}.".format(**figures)
    )
    if figures["failed_requests"] or figures["lost_steps"]:
        raise TidelaneError("The demo lost requests or work.")
    if context.card and figures["emulated"]:
        raise TidelaneError("The demo could not use the GPU, and emulated some instead.")
    if context.card and not figures["offloads"]:
        raise TidelaneError("The demo's trainer never offloaded.")
