"""Lightning under Slurm's commands, with Tidelane's own resuming switched off."""

import re
from pathlib import Path

import pytest

from harness.live import until
from harness.slurm_commands import LoginNode

TRAINER = Path(__file__).with_name("trainers") / "lightning_requeue.py"


@pytest.fixture
def login(live, stacks_env):
    live.up("H100:2", gateway=False)
    live.env |= stacks_env
    return LoginNode(live)


def fit(login, folder):
    """Submit it, and return its id and a reader of its output once it has taken some steps."""
    options = (
        f"-D {folder} -o out --gres=gpu:1 --ntasks-per-node=1 --export=ALL,TIDELANE_AUTO_RESUME=0"
    )
    (output := login.folder / folder / "out").parent.mkdir()
    output.touch()
    return login.sbatch(
        f"{options} -t 60 --signal=USR1@90 --wrap 'srun python -u {TRAINER}'"
    ), output


def test_lightning_resumes_after_a_signal_and_an_eviction_and_can_be_cancelled(login):
    (requeued, output), (cancelled, other) = fit(login, "requeued"), fit(login, "cancelled")
    until(lambda: all("step 3" in path.read_text() for path in (output, other)), within=400)

    login.run(f"scancel --signal=USR1 {requeued}; scancel {cancelled}")
    resumed = until(lambda: re.search(r"run 1 from step (\d+)", output.read_text()), within=400)

    assert int(resumed[1]) >= 3
    assert login.lines(f"squeue -h -j {requeued} -O State:.7,RestartCnt:.2") == ["RUNNING 1"]
    further = int(resumed[1]) + 3
    until(lambda: f"step {further}" in output.read_text().partition("run 1")[2], within=400)

    login.run("sbatch --wait --priority=5 --gres=gpu:2 -o /dev/null --wrap true", timeout=400)
    evicted = until(lambda: re.search(r"run 2 from step (\d+)", output.read_text()), within=400)

    assert int(evicted[1]) >= further
    output.with_name("enough").touch()
    login.reaches(requeued, "COMPLETED")
    login.reaches(cancelled, "CANCELLED")
    assert not login.live.client.workloads()
