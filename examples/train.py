"""A small trainer: a two-layer network learns a function, in NumPy.

It saves a checkpoint every so often and on SIGTERM, so an eviction loses no step. Its arithmetic
is brief, so each step also waits as it would for a GPU; several trainers then fit on a few cores.
"""

import argparse
import os
import signal
import time
from pathlib import Path

import numpy as np

Weights = dict[str, np.ndarray]


def train_step(weights: Weights, step: int) -> float:
    x = np.random.default_rng(step).uniform(-1, 1, (64, 8))
    hidden = np.tanh(x @ weights["first"])
    error = hidden @ weights["second"] - np.sin(x.sum(axis=1, keepdims=True))
    weights["first"] -= 0.05 * x.T @ (error @ weights["second"].T * (1 - hidden**2)) / len(x)
    weights["second"] -= 0.05 * hidden.T @ error / len(x)
    return float(np.mean(error**2))


def wait_for_device(seconds: float) -> None:
    # In slices, since one long sleep would run on while the process is paused.
    for _ in range(round(seconds / 0.005)):
        time.sleep(0.005)


def load(path: Path) -> tuple[Weights, int]:
    if path.exists():
        saved = dict(np.load(path))
        step = int(saved.pop("step"))
        return saved, step
    random = np.random.default_rng(0)
    return {"first": random.normal(0, 0.3, (8, 32)), "second": random.normal(0, 0.3, (32, 1))}, 0


def save(path: Path, weights: Weights, step: int) -> None:
    draft = path.with_suffix(".new.npz")
    np.savez(draft, step=step, **weights)
    draft.replace(path)
    if mark := os.environ.get("TIDELANE_SAVED"):
        Path(mark).touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.npz"))
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--step-seconds", type=float, default=0.05)
    options = parser.parse_args()

    told_to_stop = []
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.append(True))
    weights, step = load(options.checkpoint)
    while step < options.steps and not told_to_stop:
        began = time.time()
        step += 1
        loss = train_step(weights, step)
        wait_for_device(options.step_seconds)
        print(f"step {step} loss {loss:.4f} from {began:.4f} to {time.time():.4f}", flush=True)
        if step % 100 == 0:
            save(options.checkpoint, weights, step)
    save(options.checkpoint, weights, step)


if __name__ == "__main__":
    main()
