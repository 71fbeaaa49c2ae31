"""Fails if the fleet in specs/ would serve the day in load/ badly, or too dearly."""

import json
import subprocess
import sys
from pathlib import Path

MAX_UNSERVED = 0.001
MAX_RENT = 700

here = Path(__file__).parent
command = [sys.executable, "-m", "tidelane", "simulate", here / "specs", here / "load", "--json"]
result = json.loads(subprocess.check_output(command))
unserved, rent = result["unserved"], result.get("rent", 0)
print(f"Simulated: {unserved:.3%} of demand unserved, and a rent of {rent:.2f}.")
sys.exit(unserved > MAX_UNSERVED or rent > MAX_RENT)
