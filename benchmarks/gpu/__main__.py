"""Measures the ladder on one idle NVIDIA GPU: the checks of `tidelane doctor`, with more samples.

No run takes over ten minutes. It names the parts for which it had no time.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.gpu.traffic import traffic
from tidelane.cli.commands.doctor import show
from tidelane.doctor import handovers, integrity
from tidelane.doctor.catalog import CHOOSE_CARD, TORCH, VMM
from tidelane.doctor.check import Check, Status
from tidelane.doctor.runner import Runner

LIMIT_S = 585
MAX_TRAFFIC_S = 150
PARTS = ("offload", "wake", "bits", "pause", "traffic")


def checks(options: argparse.Namespace) -> dict[str, list[Check]]:
    offload, seconds = handovers.offload, 3 if options.rehearse else options.seconds
    pause = partial(handovers.pause, requests=200, steps=60)
    bits = partial(integrity.bits, offloads=10, pauses_between=10)
    play = partial(traffic, trace=options.trace, seconds=seconds)
    return {
        "offload": [
            Check("offload", partial(offload, method="torch", rounds=10), 80, TORCH),
            Check("offload-vmm", partial(offload, method="vmm", rounds=10), 80, VMM),
            Check(
                "offload-driver",
                partial(offload, method="driver", rounds=3),
                180,
                TORCH,
                can_rehearse=False,
            ),
        ],
        "wake": [Check("wake", partial(handovers.wake, rounds=10, cold_rounds=3), 180, TORCH)],
        "bits": [Check("bits", bits, 100, TORCH)],
        "pause": [Check("pause", pause, 60 if options.rehearse else 400, TORCH)],
        "traffic": [Check("traffic", play, 3 * seconds + 70, TORCH)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument(
        "--trace", type=Path, help="a CSV file with a TIMESTAMP for each request; else random times"
    )
    parser.add_argument("--seconds", type=float, default=MAX_TRAFFIC_S, help="how long it plays")
    parser.add_argument("--rehearse", action="store_true", help="a short run on the CPU")
    parser.add_argument("--record", type=Path, help="a folder for the results and logs")
    options = parser.parse_args()
    if options.trace and not options.trace.is_file():
        parser.error(f"--trace: there is no {options.trace}. Leave it out to play random times.")
    if not 1 <= options.seconds <= MAX_TRAFFIC_S:
        parser.error(f"--seconds: give 1 to {MAX_TRAFFIC_S}, so that it ends in ten minutes.")

    record = options.record or Path(tempfile.mkdtemp(prefix="tidelane-benchmark-"))
    runner = Runner(record, LIMIT_S)
    if not options.rehearse:
        [found] = runner.run([CHOOSE_CARD])
        if not runner.card:
            sys.exit(f"{found.detail}\nTo try the benchmark itself on the CPU, add --rehearse.")
        show(found, sys.stdout)
    print(f"Recording results and logs in {record}", flush=True)
    failed = False
    for part in options.only or PARTS:
        for result in runner.run(checks(options)[part]):
            failed |= result.status is Status.FAILED
            show(result, sys.stdout)
    sys.exit(failed)


if __name__ == "__main__":
    main()
