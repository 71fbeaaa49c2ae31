import json
import os
import subprocess
import sys
from pathlib import Path

from harness.cards import Cards
from harness.live import until

ROOT = Path(__file__).parents[2]


def doctor(live, *arguments, env=None):
    done = live.cli("doctor", "--json", f"--record={live.folder}/record", *arguments, env=env)
    results = json.loads(done.stdout)
    assert all(result.keys() == {"name", "status", "detail"} for result in results)
    assert done.returncode == any(result["status"] == "failed" for result in results)
    return {result["name"]: f"{result['status']}: {result['detail']}" for result in results}


def test_a_fresh_install_passes_and_is_told_how_to_start_a_cluster(live):
    results = doctor(live)

    assert results["install"].startswith("passed")
    assert results["policies"].startswith("passed")
    assert results["server"].startswith("skipped")
    assert "tidelane up" in results["server"]
    assert not live.home.exists()


def test_it_follows_a_cluster_from_healthy_to_down(live):
    live.up(gateway=False)
    until(live.client.nodes)
    check = "--only=server,nodes"

    assert doctor(live, check)["nodes"] == "passed: 1 of 1 node ready, with 2 GPUs (2 emulated)."
    assert doctor(live, check, env={"TIDELANE_TOKEN": "wrong"})["server"].startswith("failed")

    live.client.drain("a")
    assert doctor(live, check)["nodes"].startswith("failed: No node takes work.")

    live.kill("server")
    results = doctor(live, check)
    assert results["server"].startswith("failed")
    assert results["nodes"].startswith("skipped")


def test_an_unknown_check_is_refused_with_the_nearest(live):
    done = live.cli("doctor", "--only=ofload")

    assert done.returncode == 2
    assert 'Did you mean "offload"?' in done.stderr


def test_it_takes_the_first_idle_card(live):
    cards = Cards(live.folder, {"processes": {1: 30_000}}, {"name": "NVIDIA L4", "mib": 23_000})

    assert doctor(live, "--only=gpu", env=cards.env)["gpu"].startswith(
        "passed: Using GPU 1: NVIDIA L4"
    )


def test_it_leaves_a_busy_card_alone(live):
    cards = Cards(live.folder, {"processes": {1: 30_000}})

    results = doctor(live, "--only=nvml", env=cards.env)

    assert results["gpu"].startswith("failed: GPU 0 is in use")
    assert results["nvml"].startswith("skipped: It needs a GPU.")


def test_the_benchmark_does_not_fall_back_to_the_cpu(live):
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", f"--record={live.folder}"],
        cwd=ROOT,
        env=live.env | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )

    assert (done.returncode, done.stdout) == (1, "")
    assert "--rehearse" in done.stderr


def starting_python_with(live, code):
    (live.folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(live.folder)}


def test_policies_work_on_a_python_without_memfd_such_as_condas(live):
    env = starting_python_with(live, "import os; del os.memfd_create")

    assert doctor(live, "--only=policies", env=env)["policies"].startswith("passed")


def test_it_notices_a_policy_engine_that_loads_but_cannot_run(live):
    dying = "import os, sys; 'tidelane.policy.cel_worker' in sys.orig_argv and os._exit(1)"

    results = doctor(live, "--only=policies", env=starting_python_with(live, dying))

    assert results["policies"].startswith("failed")


def test_the_summary_names_no_card_if_every_check_for_it_was_skipped(live):
    env = Cards(live.folder, {}).env
    hiding = starting_python_with(live, "import sys; sys.modules['torch'] = None")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (hiding["PYTHONPATH"], env.get("PYTHONPATH"))))

    done = live.cli("doctor", "--only=offload", f"--record={live.folder}/record", env=env)

    assert done.stdout.endswith("1 passed, 0 failed, 1 skipped. Nothing ran on a GPU.\n")
