"""Which checkpoint a call of a trainer is given. One process plays all the starts of a job."""

import os
import signal

import pytest

torch = pytest.importorskip("torch", reason="testbeds/torch/install brings it")

from tidelane.torch import _resume  # noqa: E402


@pytest.fixture
def restart(monkeypatch, tmp_path):
    def restart():
        count = int(os.environ.get("TIDELANE_RESTART_COUNT", "0"))
        monkeypatch.setenv("TIDELANE_RESTART_COUNT", str(count + 1))

    monkeypatch.setenv("TIDELANE_CHECKPOINT_DIR", str(tmp_path))
    restart()
    yield restart
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture
def train(restart, tmp_path):
    def train(saves, output="out", completed=False, own=None):
        """Returns the step at which it resumed."""
        training = _resume.Training("alike", output, 1, torch.device("cpu"), None)
        latest = training.latest(own)
        training.begin()
        (path := tmp_path / f"step-{saves}").touch()
        training.note(saves, path)
        training.end(completed)
        return latest and latest.step

    return train


def test_a_call_resumes_though_its_output_folder_has_the_time_in_it(train, restart):
    train(5, "out-1200")
    restart()
    assert train(6, "out-1300") == 5


def test_a_job_that_is_evicted_after_training_does_not_train_again(train, restart):
    train(5, completed=True)
    restart()
    assert train(6) == 5


def test_a_trial_does_not_resume_from_one_that_was_pruned(train):
    train(5)
    assert train(6) is None


@pytest.mark.parametrize("skips_what_is_done", [False, True])
def test_each_fold_finds_its_own_checkpoint(train, restart, skips_what_is_done):
    train(10, "fold-0", completed=True)
    train(5, "fold-1")
    restart()
    assert skips_what_is_done or train(11, "fold-0", completed=True) == 10
    assert train(12, "fold-1", completed=True) == 5
    assert train(13, "fold-2") is None


def test_calls_that_nothing_tells_apart_do_not_resume(train, restart):
    train(10, completed=True)
    train(5)
    restart()
    assert train(11, completed=True) is None
    assert train(12) is None


def test_the_scripts_own_checkpoint_holds_if_it_is_newer(train, restart, tmp_path):
    (own := tmp_path / "own").touch()
    os.utime(own, (0, 0))
    train(5)
    restart()
    assert train(6, own=own) == 5
    restart()
    os.utime(own, (2**32, 2**32))
    assert train(7, own=own) is None
