"""Kill the leader again and again under load, on a real PostgreSQL, and count the harm."""

import argparse
import random
import statistics
import sys
import tempfile
import time

from benchmarks.figures import heading, row
from harness.postgres import Postgres
from harness.redundant import NO_HARM, Load, Redundant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, moments = parser.parse_args().kills, random.Random(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres() as postgres,
        Redundant(folder, postgres.fresh_database()) as cluster,
    ):
        cluster.up()
        with Load(cluster, cluster.serve(gpu=1)) as load:
            took_s = []
            for _ in range(kills):
                time.sleep(moments.random())
                took_s.append(cluster.kill_the_leader())
        harm = load.tally()
    heading(f"{kills} kills under {len(load.acknowledged)} jobs and {len(load.statuses)} requests")
    for what, count in harm.items():
        row(what, str(count))
    spread = f"median {statistics.median(took_s):.2f} s, worst {max(took_s):.2f} s"
    row("from the kill until a new job has run", spread)
    row("kills after which that took over 5 s", str(sum(each > 5 for each in took_s)))
    sys.exit(harm != NO_HARM)


if __name__ == "__main__":
    main()
