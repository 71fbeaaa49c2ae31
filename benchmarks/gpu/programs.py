"""What the GPU benchmark runs: a trainer, a model server and a plain copy. Only PyTorch is needed.

Times are `time.monotonic()`, which all processes of a machine share.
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

ON_GPU = torch.cuda.is_available()
DEVICE, TYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
SOLO_TOLERANCE = 1.15
LONG_REQUEST_S = 0.2


def wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def transformer(layers: int, width: int) -> torch.nn.Module:
    layers, width = (layers, width) if ON_GPU else (2, 32)
    layer = torch.nn.TransformerEncoderLayer(width, 16, 4 * width, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    return model.to(DEVICE, TYPE)


def batch(size: int, length: int, width: int) -> torch.Tensor:
    shape = (size, length, width) if ON_GPU else (4, 32, 32)
    return torch.randn(shape, device=DEVICE, dtype=TYPE)


def fill_to(gib: float) -> list[torch.Tensor]:
    """Live tensors that stand in for a larger model."""
    missing = int(gib * 2**30) - (torch.cuda.memory_allocated() if ON_GPU else 0)
    sizes = [min(2**28, missing - start) // 4 for start in range(0, missing, 2**28)]
    return [torch.randn(size, device=DEVICE) for size in sizes]


def train(options: argparse.Namespace) -> None:
    """Unless told to, it never waits for the GPU: the hardest case for a pause."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(bool(options.digest))
    model, inputs = transformer(12, 1024), batch(options.batch, 512, 1024)
    optimizer, ballast = torch.optim.AdamW(model.parameters(), 1e-4), []
    attached, step = sys.modules.get("tidelane.torch"), 0
    while step < options.steps and not Path("finish").exists():
        loss = (model(inputs).float() - inputs.float().roll(1, 1)).pow(2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if (step := step + 1) == 1:
            ballast = fill_to(options.gib)
        if options.waits:
            wait()
        print(f"step {step} {time.monotonic()}", flush=True)
        if attached:
            attached.step()
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *ballast):
        digest.update(tensor.detach().cpu().view(torch.uint8).numpy().tobytes())
    print(f"digest {step} {digest.hexdigest()}", flush=True)


def serve(options: argparse.Namespace) -> None:
    torch.set_grad_enabled(False)
    model = transformer(24, 2048).eval().requires_grad_(False)
    inputs, ballast = batch(1, 256, 2048), fill_to(options.gib)
    model(inputs)
    # A captured graph makes the time of a pass the GPU's alone, but such a replica cannot sleep.
    graph = torch.cuda.CUDAGraph() if ON_GPU and not options.gib else None
    if graph:
        with torch.cuda.graph(graph):
            model(inputs)

    def one_pass() -> float:
        began = time.monotonic()
        graph.replay() if graph else model(inputs)
        wait()
        return time.monotonic() - began

    solo_s, turn = statistics.median(one_pass() for _ in range(50)), threading.Lock()
    passes = {"/once": 1, "/long": max(round(LONG_REQUEST_S / solo_s), 1)}

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            times = {"arrived": time.monotonic(), "blocks": len(ballast)}
            if self.path == "/until-quiet":
                took_s, times["answered"] = one_pass(), time.monotonic()
                while took_s > SOLO_TOLERANCE * solo_s and time.monotonic() < times["arrived"] + 3:
                    took_s = one_pass()
                times["quiet"] = time.monotonic() - took_s
            elif self.path in passes:
                with turn:
                    times["worked_s"] = sum(one_pass() for _ in range(passes[self.path]))
            body = json.dumps(times).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 512
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()


def copy(options: argparse.Namespace) -> None:
    source = torch.ones(int(options.gib * 2**30), dtype=torch.uint8, device=DEVICE)
    target, rates = torch.empty(source.shape, dtype=torch.uint8, pin_memory=ON_GPU), []
    for _ in range(5):
        wait()
        began = time.monotonic()
        target.copy_(source, non_blocking=True)
        wait()
        rates.append(options.gib / (time.monotonic() - began))
    print(max(rates))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("program", choices=["train", "serve", "copy"])
    parser.add_argument("--gib", type=float, default=0)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--waits", action="store_true")
    parser.add_argument("--digest", action="store_true")
    arguments = parser.parse_args()
    {"train": train, "serve": serve, "copy": copy}[arguments.program](arguments)
