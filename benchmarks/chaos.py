"""Inject faults into clusters of real processes under load, and count the harm. It needs root."""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.figures import heading, row
from harness.chaos.judge import Harm
from harness.chaos.plan import SERVERS
from harness.chaos.sandbox import SOURCE, Run, play


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="in all clusters together")
    parser.add_argument("--seed", type=int, default=0, help="the same seed plans the same faults")
    parser.add_argument("--database", choices=SERVERS, help="the default is a cluster on each")
    parser.add_argument("--interval", type=float, default=1.0, help="mean seconds between faults")
    parser.add_argument("--source", type=Path, default=SOURCE, help="another checkout's src folder")
    options = parser.parse_args()
    databases = [options.database] if options.database else list(SERVERS)
    folder, began_s = Path(tempfile.mkdtemp(prefix="tidelane-chaos-")), time.monotonic()
    print(f"The faults, the daemons' logs and the jobs' journals go to {folder}.", flush=True)
    runs = [
        Run(
            folder=str(folder / database),
            database=database,
            seed=options.seed,
            faults=len(range(index, options.faults, len(databases))),
            interval_s=options.interval,
            source=str(options.source.absolute()),
        )
        for index, database in enumerate(databases)
    ]
    reports = play(runs)
    took_s = time.monotonic() - began_s
    for run, report in zip(runs, reports, strict=True):
        heading(f"{run.faults} faults on {run.database}, seed {run.seed}, in {took_s:.0f} s")
        harms = Counter(finding.harm for finding in report.findings)
        for what, count in (report.injected | report.work | {h: harms[h] for h in Harm}).items():
            row(what, str(count))
        for finding in report.findings:
            print(f"  {finding.harm.name}: {finding.detail}")
    if any(report.findings for report in reports):
        sys.exit(f"The evidence is kept in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
