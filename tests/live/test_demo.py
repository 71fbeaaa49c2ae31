import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_demo_runs_from_a_built_wheel_outside_the_checkout(live):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", live.folder, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    [wheel] = live.folder.glob("*.whl")
    subprocess.run([sys.executable, "-m", "zipfile", "-e", wheel, live.folder / "site"], check=True)

    done = live.cli("demo", "--seconds=6", "--json", env={"PYTHONPATH": str(live.folder / "site")})

    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert figures["failed_requests"] == figures["lost_steps"] == 0
    assert min(figures["requests"], figures["handovers"], figures["training_steps"]) > 0
