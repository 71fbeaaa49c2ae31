import json
import os
import subprocess
import time

import pytest

from harness.live import is_gone
from tidelane.doctor.check import REHEARSED, Card, Check, Measurement, Skipped
from tidelane.doctor.runner import RESULTS_FILE, Runner
from tidelane.model.errors import TidelaneError

H100 = Card("H100", 80 * 1024, "3")


def passes(context):
    context.note("12 ms", target="10 ms")


def finds_a_card(context):
    context.publish(H100)


def raising(error):
    def check(context):
        raise error

    return check


def run(folder, limit_s=60, **checks):
    checks = [Check(name, function, usual_s=0) for name, function in checks.items()]
    return {result.name: result for result in Runner(folder, limit_s).run(checks)}


def test_no_kind_of_failure_ends_the_run(tmp_path):
    results = run(
        tmp_path,
        fails=raising(TidelaneError("It broke.")),
        has_a_bug=raising(KeyError("step")),
        crashes=lambda _: os._exit(9),
        skips=raising(Skipped("Not here.")),
        passes=passes,
    )

    assert [r.status for r in results.values()] == [*["failed"] * 3, "skipped", "passed"]
    assert "It broke." in results["fails"].detail
    assert "code 9" in results["crashes"].detail
    assert "Traceback" in (tmp_path / "doctor.log").read_text()


def test_each_result_is_on_disk_before_the_next_check_starts(tmp_path):
    def reads_the_record(context):
        context.note(json.loads((tmp_path / RESULTS_FILE).read_text())["name"])

    results = run(tmp_path, first=passes, second=reads_the_record)

    assert results["second"].detail.endswith("first")


def test_a_check_that_hangs_keeps_its_figures_and_leaves_no_process(tmp_path):
    def hangs(context):
        orphan = "setsid sleep 600 >/dev/null & echo $!"
        context.note(subprocess.check_output(orphan, shell=True, text=True).strip())
        time.sleep(600)

    results = run(tmp_path, limit_s=3, hangs=hangs, late=passes)

    _, reason, pid = results["hangs"].detail.splitlines()
    assert results["hangs"].status == "failed"
    assert reason.startswith("It timed out after 3 s.")
    assert "--only hangs" in reason
    assert is_gone(int(pid))
    assert results["late"].status == "skipped"
    assert "--only late" in results["late"].detail


def test_figures_say_where_they_were_measured(tmp_path):
    results = run(tmp_path, rehearsed=passes, gpu=finds_a_card, real=passes)

    assert (results["rehearsed"].detail, results["rehearsed"].gpu) == (f"{REHEARSED}\n12 ms", None)
    assert (results["real"].detail, results["real"].gpu) == ("12 ms (target: 10 ms)", "H100")


def test_a_check_sees_only_the_chosen_card_and_a_rehearsal_none(tmp_path, monkeypatch):
    def looks(context):
        context.note(f"[{os.environ['CUDA_VISIBLE_DEVICES']}]")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")

    results = run(tmp_path, rehearsed=looks, gpu=finds_a_card, real=looks)

    assert results["rehearsed"].detail.endswith("[]")
    assert results["real"].detail == "[3]"


def test_only_a_check_that_passed_is_a_baseline(tmp_path):
    def measures_and_fails(context):
        context.publish(Measurement("bad", 2))
        raise TidelaneError("The bits differ.")

    results = run(
        tmp_path,
        good=lambda context: context.publish(Measurement("good", 1)),
        bad=measures_and_fails,
        later=lambda context: context.note(str(context.earlier)),
    )

    assert results["later"].detail.endswith("{'good': 1}")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"needs": ("json", "no_such_module")}, "no_such_module is not installed."),
        ({"can_rehearse": False}, "It needs a GPU."),
    ],
)
def test_what_cannot_run_here_is_skipped_with_the_reason(tmp_path, fields, reason):
    [result] = Runner(tmp_path, 60).run([Check("some", passes, 0, **fields)])

    assert (result.status, result.detail) == ("skipped", reason)


def test_untimed_checks_run_together_and_a_timed_one_alone(tmp_path, monkeypatch):
    def meets(own, other):
        def check(context):
            (tmp_path / own).touch()
            while not (tmp_path / other).exists():
                time.sleep(0.01)

        return Check(own, check, 0, parallel=True)

    def counts_results(context):
        context.note(str(len((tmp_path / RESULTS_FILE).read_text().splitlines())))

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    checks = [meets("a", "b"), meets("b", "a"), Check("timed", counts_results, 0)]

    results = list(Runner(tmp_path, 30).run(checks))

    assert [result.status for result in results] == ["passed"] * 3
    assert results[-1].detail.endswith("2")
