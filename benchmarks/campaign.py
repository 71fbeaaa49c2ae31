"""Play many seeds of the fault campaign or of the random clusters, or tell the story of one."""

import argparse
import sys
import time

from benchmarks.figures import heading, row
from harness import random_clusters
from harness.campaign import run

CAMPAIGNS = {"faults": run.play, "scheduling": random_clusters.play}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("campaign", nargs="?", choices=CAMPAIGNS, default="faults")
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    play = CAMPAIGNS[options.campaign]
    if options.replay is not None:
        play(options.replay, verbose=True)
        return
    heading(f"{options.seeds} seeds of {options.campaign}, simulated")
    failed, began_s = 0, time.process_time()
    for seed in range(options.first, options.first + options.seeds):
        try:
            play(seed)
        except Exception as error:
            failed += 1
            if failed <= 20:
                print(f"  seed {seed}: {error!r}"[:300], flush=True)
        if (seed + 1) % 500 == 0:
            row(f"through seed {seed}", f"{failed} failed")
    row("seeds that broke a rule", str(failed))
    row("CPU time", f"{time.process_time() - began_s:.0f} s")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
