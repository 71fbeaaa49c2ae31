"""A small trainer in PyTorch: a transformer learns to count, on a GPU if there is one.

The lines with `tidelane` let it offload, and save a checkpoint when it is stopped. It also runs
under torchrun.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tidelane.torch

TOKENS = 256


def network(width: int, layers: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
    body = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(TOKENS, width), body, nn.Linear(width, TOKENS))


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=512 if on_gpu else 32)
    parser.add_argument("--layers", type=int, default=6 if on_gpu else 2)
    options = parser.parse_args()

    device, rank = "cuda" if on_gpu else "cpu", int(os.environ.get("RANK", 0))
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.manual_seed(0)
    model = shared = network(options.width, options.layers).to(device)
    optimizer, step = torch.optim.AdamW(model.parameters(), 3e-4), 0
    if options.checkpoint.exists():
        step, weights, moments = torch.load(options.checkpoint, map_location="cpu")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if on_gpu else "gloo")
        shared = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def save() -> None:
        if rank == 0:
            draft = options.checkpoint.with_suffix(".new")
            torch.save((step, model.state_dict(), optimizer.state_dict()), draft)
            draft.replace(options.checkpoint)
        tidelane.torch.saved()

    tidelane.torch.attach(save=save)
    tidelane.torch.step()
    while step < options.steps:
        began, step = time.time(), step + 1
        random = torch.Generator().manual_seed(step * 4096 + rank)
        tokens = torch.randint(TOKENS, (16, 256 if on_gpu else 16), generator=random).to(device)
        loss = nn.functional.cross_entropy(shared(tokens).mT, (tokens + 1) % TOKENS)
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        optimizer.step()
        print(
            f"step {step} loss {loss.item():.4f} from {began:.4f} to {time.time():.4f}", flush=True
        )
        if step % 500 == 0:
            save()
        tidelane.torch.step()
    save()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
