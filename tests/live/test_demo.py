import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FLEET = """
import pathlib, sys, msgspec
from benchmarks.fidelity import compare
sys.stdout.buffer.write(msgspec.json.encode(compare("fleet", 20, pathlib.Path(sys.argv[1]))))
"""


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
    assert figures["offloads"] > 0
    assert figures["requests_by_service"].keys() == {"chat", "coder", "embed", "rank"}


def test_twelve_services_and_a_queue_of_jobs_share_four_gpus_with_no_failed_request(live):
    command = [sys.executable, "-c", FLEET, live.folder]

    done = subprocess.run(command, cwd=ROOT, env=live.env, capture_output=True, check=False)

    assert done.returncode == 0, done.stderr.decode()
    figures, simulated = json.loads(done.stdout)
    assert figures["failed_requests"] == figures["lost_steps"] == 0
    assert len(figures["requests_by_service"]) == len(simulated["request_waits"]) == 12
    assert min(figures["offloads"], figures["training_steps"], simulated["goodput"]) > 0
