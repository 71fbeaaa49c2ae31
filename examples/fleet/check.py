"""Fails if the fleet in specs/ would serve the day in load/ badly, or too dearly."""

import json
import subprocess
import sys
from pathlib import Path

MOST_UNSERVED = 0.001
MOST_RENT = 700

here = Path(__file__).parent
command = [sys.executable, "-m", "tidelane", "simulate", here / "specs", here / "load", "--json"]
result = json.loads(subprocess.check_output(command))
unserved, rent = result["unserved"], result.get("rent", 0)
print(f"Simulated: {unserved:.3%} of demand unserved, and a rent of {rent:.2f}.")
sys.exit(unserved > MOST_UNSERVED or rent > MOST_RENT)
