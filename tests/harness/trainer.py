"""A PyTorch job with all that makes state hard to move, and that knows nothing of Tidelane.

It has tied weights, a view, dropout, mixed precision and gradients that span two steps. Files in
its working folder steer it. When `finish` appears it trains again from the start, for as many
steps, and prints a digest of both runs.
"""

import argparse
import hashlib
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 16), nn.Linear(16, 32, bias=False)
        self.head.weight = self.embedding.weight
        self.body = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1), nn.GELU())
        self.table = torch.randn(4, 32)
        self.row = self.table[2, ::2]

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens) + self.row))


class Run:
    def __init__(self, wrap=None):
        torch.manual_seed(0)
        self.model = self.wrapped = Model()
        if wrap == "ddp":
            self.wrapped = nn.parallel.DistributedDataParallel(self.model)
        elif wrap == "fsdp":
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.model.body)
            fully_shard(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        torch.manual_seed(1 + int(os.environ.get("RANK", 0)))
        self.steps = 0

    def step(self):
        for _ in range(2):
            tokens = torch.randint(32, (8,))
            with torch.autocast("cpu", torch.bfloat16):
                loss = nn.functional.cross_entropy(self.wrapped(tokens), tokens.roll(1))
            loss.backward()
        self.steps += 1
        self.optimizer.step()
        if self.steps % 2 == 0:
            self.optimizer.zero_grad()
        self.model.table.mul_(0.999)

    def digest(self):
        return digest(self.model.state_dict())


def digest(weights):
    local = (w.to_local() if hasattr(w, "to_local") else w for w in weights.values())
    return hashlib.sha256(repr([w.tolist() for w in local]).encode()).hexdigest()


def say(text):
    os.write(1, f"{os.environ.get('RANK', 0)}: {text}\n".encode())


def anyone(wants):
    votes = torch.tensor(int(wants))
    if dist.is_initialized():
        dist.all_reduce(votes)
    return bool(votes)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--wrap", choices=["ddp", "fsdp"])
    parser.add_argument("--saves", choices=["when-asked", "on-sigterm"])
    parser.add_argument("--collective-seconds", type=float)
    options = parser.parse_args()
    if options.wrap:
        dist.init_process_group("gloo")
    run, told_to_stop, graphs = Run(options.wrap), [], []

    def save():
        weights = run.model.state_dict()
        torch.save((run.steps, weights), f"saved-{os.environ.get('RANK', 0)}.pt")
        say(f"saved {run.steps} {run.digest()}")

    if options.saves == "when-asked":
        import tidelane.torch

        tidelane.torch.attach(save=save)
    elif options.saves == "on-sigterm":
        signal.signal(signal.SIGTERM, lambda *_: told_to_stop.append(True))
    package = getattr(sys.modules.get("tidelane.torch"), "__file__", None)
    say(f"process {os.getpid()} of {os.environ.get('WORLD_SIZE', 1)} with {package}")

    while not anyone(Path("finish").exists()):
        if told_to_stop:
            return save()
        if Path("capture").exists() and not graphs:
            graphs.append(object.__new__(torch.cuda.CUDAGraph))
            say("captured")
            while Path("hold").exists():
                time.sleep(0.02)
        say(f"step {run.steps + 1}")
        run.step()
        if run.steps == 3 and options.collective_seconds:
            dist.group.WORLD.set_timeout(timedelta(seconds=options.collective_seconds))
        time.sleep(0.1)
    if options.collective_seconds:
        dist.group.WORLD.set_timeout(dist.default_pg_timeout)
    disturbed, again = run.digest(), Run(options.wrap)
    while again.steps < run.steps:
        again.step()
    say(f"digests {disturbed} {again.digest()}")
    return dist.destroy_process_group() if options.wrap else None


if __name__ == "__main__":
    main()
