"""Short programs that ask the device one thing each."""

import argparse
import sys
import time

import torch


def versions(options: argparse.Namespace) -> None:
    ones = torch.ones(8, 8, device=options.device)
    assert (ones @ ones).sum().item() == 512
    where = "the CPU"
    if options.device == "cuda":
        where = f"{torch.cuda.get_device_name()} with CUDA {torch.version.cuda}"
    print(f"PyTorch {torch.__version__} computes on {where}.")


def hold(options: argparse.Namespace) -> None:
    """Keep a gibibyte until the input closes."""
    block = torch.ones(2**30, dtype=torch.uint8, device=options.device)
    print(block[-1].item(), flush=True)
    sys.stdin.read()


def copy(options: argparse.Namespace) -> None:
    """The best rate of a plain copy to pinned host memory, in GiB/s."""
    device = torch.get_device_module(options.device)
    source = torch.ones(int(options.gib * 2**30), dtype=torch.uint8, device=options.device)
    target, rates = torch.empty(source.shape, dtype=torch.uint8, pin_memory=source.is_cuda), []
    for _ in range(5):
        device.synchronize()
        began = time.monotonic()
        target.copy_(source, non_blocking=True)
        device.synchronize()
        rates.append(options.gib / (time.monotonic() - began))
    print(max(rates))


if __name__ == "__main__":
    probes = {probe.__name__: probe for probe in (versions, hold, copy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("probe", choices=probes)
    parser.add_argument("--gib", type=float, default=1)
    arguments = parser.parse_args()
    probes[arguments.probe](arguments)
