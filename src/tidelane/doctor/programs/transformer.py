"""The trainer and the model server whose hand-overs are timed.

The trainer adds the time of each step to the file `steps`, and ends when `finish` appears.
"""

import argparse
import hashlib
import json
import os
import statistics
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch

SOLO_TOLERANCE = 1.15
LONG_REQUEST_S = 0.2
BLOCK_BYTES = 2**28


def transformer(device: str, layers: int, width: int) -> torch.nn.Module:
    layers, width, dtype = (layers, width, torch.bfloat16) if device == "cuda" else (2, 32, None)
    layer = torch.nn.TransformerEncoderLayer(
        width, 16, 4 * width, dropout=0, batch_first=True, device=device, dtype=dtype
    )
    return torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


def batch(device: str, *shape: int) -> torch.Tensor:
    if device == "cuda":
        return torch.randn(shape, device=device, dtype=torch.bfloat16)
    return torch.randn(4, 32, 32)


def fill_to(device: str, gib: float) -> list[torch.Tensor]:
    """Live tensors that stand in for a larger model."""
    missing = int(gib * 2**30) - (torch.cuda.memory_allocated() if device == "cuda" else 0)
    sizes = [min(BLOCK_BYTES, missing - start) // 4 for start in range(0, missing, BLOCK_BYTES)]
    return [torch.randint(2**31 - 1, (size,), device=device, dtype=torch.int32) for size in sizes]


def checksums(blocks: list[torch.Tensor]) -> list[int]:
    return [int(block.sum()) for block in blocks]


def train(options: argparse.Namespace) -> None:
    """Unless told to, it never waits for the GPU: the hardest case for a pause."""
    device = options.device
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(options.digest)
    model, inputs = transformer(device, 12, 1024), batch(device, options.batch, 512, 1024)
    optimizer, step = torch.optim.AdamW(model.parameters(), 1e-4), 0
    ballast: list[torch.Tensor] = []
    with open("steps", "a", buffering=1) as steps:
        while step < options.steps and not Path("finish").exists():
            (model(inputs).float() - inputs.float().roll(1, 1)).pow(2).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if (step := step + 1) == 1:
                ballast = fill_to(device, options.gib)
                sums = checksums(ballast)
            if options.waits:
                torch.get_device_module(device).synchronize()
            print(time.monotonic(), file=steps)
    if ballast and checksums(ballast) != sums:
        sys.exit("Its tensors came back changed.")
    if options.digest:
        digest = hashlib.sha256()
        for weights in model.parameters():
            digest.update(weights.detach().cpu().view(torch.uint8).numpy().tobytes())
        print(f"digest {step} {digest.hexdigest()}")


def serve(options: argparse.Namespace) -> None:
    device, on_gpu = options.device, options.device == "cuda"
    model = transformer(device, 24, 2048).eval().requires_grad_(False)
    inputs = batch(device, 1, 256, 2048)
    model.ballast = fill_to(device, options.gib)
    # A captured graph makes the time of a pass the GPU's alone, but such a replica cannot sleep.
    graph = _captured(model, inputs) if on_gpu and not options.gib else None

    def one_pass() -> float:
        began = time.monotonic()
        graph.replay() if graph else model(inputs)
        torch.get_device_module(device).synchronize()
        return time.monotonic() - began

    solo_s, turn = statistics.median(one_pass() for _ in range(50)), threading.Lock()
    passes = {"/once": 1, "/long": max(round(LONG_REQUEST_S / solo_s), 1)}
    give_up_s = 1.5 if on_gpu else 0.1

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            arrived, worked_s = time.monotonic(), 0.0
            if self.path == "/until-quiet":
                while (worked_s := one_pass()) > SOLO_TOLERANCE * solo_s:
                    if time.monotonic() > arrived + give_up_s:
                        break
            elif self.path in passes:
                with turn:
                    worked_s = sum(one_pass() for _ in range(passes[self.path]))
            began = time.monotonic() - worked_s
            body = json.dumps({"arrived": arrived, "began": began, "worked_s": worked_s}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 512
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()


def _captured(model: torch.nn.Module, inputs: torch.Tensor) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # Libraries make their handles and plans now, which a capture forbids.
            model(inputs)
    with torch.cuda.graph(graph, stream=stream):
        model(inputs)
    return graph


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("program", choices=["train", "serve"])
    parser.add_argument("--gib", type=float, default=0, help="the memory to hold")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--waits", action="store_true", help="for the GPU, after each step")
    parser.add_argument("--digest", action="store_true", help="be repeatable and print a digest")
    arguments = parser.parse_args()
    {"train": train, "serve": serve}[arguments.program](arguments)
