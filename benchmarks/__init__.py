"""Speed and memory, each beside a peer in one run. Run one with `python -m benchmarks.NAME`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # They share the tests' harness.
