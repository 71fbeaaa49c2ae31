"""Seeded storms of server crashes and provider faults. The first broken rule ends the run.

With no argument the provider is a model. `python -m benchmarks.storms ec2 gce` plays them through
the real providers and their doubles, which `testbeds/cloud/install` brings.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figures import heading, row
from harness.accounts import open_account
from harness.stormy_cloud import weather

SEEDS, SEEDS_FOR_EACH_PROVIDER = 1000, 50


def through(provider, seed):
    with TemporaryDirectory() as folder, open_account(provider, Path(folder)) as account:
        return weather(seed, account, Path(folder))


def show(title, storms):
    counts = [(storm.crashes, len(storm.created)) for storm in storms]
    heading(f"{len(counts)} storms{title}, with no leaked instance and no pool above its limit")
    row("Server crashes", str(sum(crashes for crashes, _ in counts)))
    row("Instances created", str(sum(created for _, created in counts)))


if __name__ == "__main__":
    for provider in sys.argv[1:]:
        storms = (through(provider, seed) for seed in range(SEEDS_FOR_EACH_PROVIDER))
        show(f" through {provider} (emulated)", storms)
    if not sys.argv[1:]:
        show(" (simulated)", map(weather, range(SEEDS)))
