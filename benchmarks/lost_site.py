"""How long requests fail when a site is killed, with real processes on emulated GPUs."""

import time
from itertools import pairwise
from tempfile import TemporaryDirectory

from benchmarks.figures import heading, row
from harness.live import Live, until
from harness.sites import TwoSites


def main():
    heading("Losing a site, on emulated GPUs")
    with TemporaryDirectory() as folder, Live(folder) as live:
        live.start("server", "server", "--port=0")
        with TwoSites(live) as sites:
            sites.kill_the_busy_one()
            live.reaches("train", "pending")
            yielded_s = time.monotonic() - sites.killed_at
            until(lambda: sites.answers_since_the_kill() > 100)
        after = [answered for sent, answered in sites.answers if sent > sites.killed_at]
        gap_s = max(b - a for a, b in pairwise([sites.killed_at, *sorted(after)]))
        row(
            "first answer to a request sent after the kill", f"{min(after) - sites.killed_at:.2f} s"
        )
        row("longest time without an answer", f"{gap_s:.2f} s")
        row("failed requests", f"{sites.failures} of {sites.failures + len(sites.answers)}")
        row("training at the other site has yielded after", f"{yielded_s:.1f} s")


if __name__ == "__main__":
    main()
