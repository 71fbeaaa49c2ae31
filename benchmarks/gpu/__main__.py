"""Measures the ladder on one idle NVIDIA GPU of 80 GiB or more, with 100 GiB of host memory.

It needs Tidelane and a CUDA build of PyTorch, and takes about 40 minutes.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.gpu import handovers
from benchmarks.gpu.rig import Rig
from benchmarks.gpu.traffic import traffic
from tidelane.model.errors import TidelaneError

TRACE = "AzureLLMInferenceTrace_code.csv"
PARTS = ("pause", "offload", "wake", "traffic", "bits")


def main() -> None:
    reference = Path(os.environ.get("TIDELANE_REFERENCE", ".")) / "data" / "traffic" / TRACE
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument("--trace", type=Path, default=reference, help=f"a copy of {TRACE}")
    parser.add_argument("--seconds", type=float, default=400, help="how much of it to play")
    parser.add_argument("--rehearse", action="store_true", help="a short run on the CPU")
    options = parser.parse_args()
    parts = options.only or PARTS
    if "traffic" in parts and not options.trace.is_file():
        parser.error(f"--trace: there is no {options.trace}. Give the path of {TRACE}.")
    play = partial(traffic, trace=options.trace, seconds=5 if options.rehearse else options.seconds)
    with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
        try:
            rig.begin(options.rehearse)
        except TidelaneError:
            sys.exit("found no NVIDIA GPU. To try the benchmark itself on the CPU, add --rehearse.")
        print(
            "A rehearsal: these figures say nothing of a GPU." if rig.rehearsal else rig.card.model
        )
        for part in parts:
            (play if part == "traffic" else getattr(handovers, part))(rig)
            rig.clear()


if __name__ == "__main__":
    main()
