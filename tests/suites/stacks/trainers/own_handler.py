"""A DDP loop with workers that saves on SIGTERM by itself, and slowly on rank 0."""

import os
import signal
import sys
import time
from pathlib import Path

import progress
import torch
import torch.distributed as dist

told_to_stop = []
signal.signal(signal.SIGTERM, lambda *_: told_to_stop.append(True))
model = torch.nn.Linear(8, 1)
checkpoint, done = Path(os.environ["TIDELANE_CHECKPOINT_DIR"]) / "own.pt", 0
if checkpoint.exists():
    done, weights = torch.load(checkpoint)
    model.load_state_dict(weights)
trained = model
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    trained = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.randn(400, 8), 4, num_workers=2)
for step, batch in zip(range(done + 1, 15), loader, strict=False):
    trained(batch).square().mean().backward()
    optimizer.step()
    progress.stepped(step)
    if told_to_stop:
        if progress.RANK == "0":
            time.sleep(1)
            torch.save((step, model.state_dict()), checkpoint)
            progress.say(f"saved {step}")
        sys.exit(1)
progress.finished(model)
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
