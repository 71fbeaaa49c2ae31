"""Small programs that attach to an agent, and train until the file `finish` appears.

Each runs in a process of its own, because an offload moves every tensor of its process.
"""

import ctypes
import json
import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tidelane.torch
from tidelane.torch import _boundaries, _gang, _methods

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def say(**facts):
    with open(f"said-{RANK}", "a") as said:
        said.write(json.dumps(facts) + "\n")


def join():
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=RANK, world_size=WORLD)


class Training:
    """Steps of several backward passes, of which only the last is synchronized."""

    def __init__(self, width=8, device="cpu", passes=4):
        torch.manual_seed(0)
        self.width, self.device, self.passes = width, device, passes
        self.model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))
        for weight in self.model.parameters():
            weight.data = weight.data.to(device)
        self.wrapped = self.model
        if dist.is_initialized():
            self.wrapped = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        self.steps = 0
        torch.manual_seed(1 + RANK)

    def step(self, before_pass=lambda _number: None):
        for number in range(1, self.passes + 1):
            before_pass(number)
            local = dist.is_initialized() and number < self.passes
            with self.wrapped.no_sync() if local else nullcontext():
                self.wrapped(torch.randn(2, self.width).to(self.device)).square().mean().backward()
        self.steps += 1
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return [weight.detach().flatten()[:64].tolist() for weight in self.model.parameters()]


def until_finished(run, before_pass=lambda _number: time.sleep(0.01)):
    while True:
        finished = torch.tensor(int(Path("finish").exists()))
        if WORLD > 1:
            dist.all_reduce(finished)
        if finished:
            return
        run.step(before_pass)


def compare(run, **options):
    weights, again = run.weights(), Training(**options)
    while again.steps < run.steps:
        again.step()
    say(same=weights == again.weights())


def accumulates(uneven=False):
    """Its steps count as long, and it says which pass it is about to run."""

    def before_pass(number):
        say(at=[run.steps, number])
        time.sleep(0.3 if number < run.passes else 0)

    _boundaries.MAX_STEP_WAIT_S, _gang.MID_STEP_PATIENCE_S = 0, 0.5 if uneven else 60
    join()
    passes = 2 if uneven and RANK else 8
    run = Training(passes=passes)
    until_finished(run, before_pass)
    compare(run, passes=passes)


def large_ddp():
    """Its buckets of 16 MiB stand for gigabytes."""
    join()
    Training(passes=1).step()  # What PyTorch allocates at its first use is no part of a model.
    baseline = tidelane.torch._attached._mover._device.allocated_bytes(0)
    _methods.MAX_LEFT_BEHIND = baseline + (8 << 20)
    run = Training(width=2048, passes=1)
    for _ in range(2):
        run.step()
    say(built=True)
    until_finished(run)
    compare(run, width=2048, passes=1)


def checks_a_flag(mid_step=False):
    """Like a trainer whose handler only sets a flag, and that then takes another whole step."""
    from harness.second_device import DEVICE, SecondDevice

    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append(card.allocations))
    _boundaries.MAX_STEP_WAIT_S = 0 if mid_step else 60
    join()
    with SecondDevice() as card:
        # DDP's buckets would not be marked, so a gang has only its emptied memory to trip over.
        run = Training(device=DEVICE if WORLD == 1 else "cpu")
        while not told:
            run.step(lambda _: time.sleep(0.02))
        run.step()
        say(allocated=card.allocations - told[0], weights=run.weights())
    compare(run)


def exports():
    """It writes through addresses that it gave away before an offload."""
    by_protocol, by_capsule, moved = torch.zeros(4), torch.zeros(4), torch.ones(4)
    views = torch.from_dlpack(by_protocol), torch.from_dlpack(torch.to_dlpack(by_capsule))
    graphs = [object.__new__(torch.cuda.CUDAGraph)] if "GRAPH" in os.environ else []
    address = moved.data_ptr()
    until_finished(Training())
    for view in views:
        view += 7
    kept = moved.data_ptr() == address and (ctypes.c_float * 4).from_address(address)[3] == 1
    say(seen=[by_protocol.tolist(), by_capsule.tolist()], kept=kept, graphs=len(graphs))


if __name__ == "__main__":
    tidelane.torch.attach()
    globals()[sys.argv[1]](**dict.fromkeys(sys.argv[2:], True))
