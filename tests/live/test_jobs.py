import json

import pytest

from harness.live import is_gone, is_stopped, until
from tidelane import Refused


def test_run_streams_the_log_and_returns_the_exit_code(box):
    done = box.cli("run", "--gpu", "2", "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exit 7")

    assert (done.stdout, done.returncode) == ("0,1\n", 7)


def test_a_job_is_retried_and_told_so(box):
    box.submit(
        "flaky", "echo try $TIDELANE_RESTART_COUNT; [ $TIDELANE_RESTART_COUNT = 1 ]", retries=1
    )

    assert box.client.wait("flaky", timeout=30).state == "succeeded"
    assert box.log("flaky") == "try 0\ntry 1\n"


def test_a_long_log_is_whole_when_the_job_has_ended(box):
    box.submit("chatty", "head -c 9000000 /dev/zero")

    box.client.wait("chatty", timeout=60)

    assert len(box.log("chatty")) == 9_000_000


def test_a_job_that_ignores_sigterm_is_killed_with_its_escaped_children(box):
    escape = "trap '' TERM; (setsid sleep 600 & echo $!); echo $$; sleep 600"
    box.submit("stubborn", escape, grace="200ms")
    pids = until(lambda: len(lines := box.log("stubborn").split()) == 2 and lines)

    box.client.cancel("stubborn")

    assert box.client.wait("stubborn", timeout=30).state == "cancelled"
    assert all(is_gone(int(pid)) for pid in pids)


def test_a_job_that_cannot_launch_says_why_and_holds_up_no_other(box):
    box.submit("broken", ["no-such-program"], gpu=2)
    box.submit("healthy", "true", gpu=2)

    assert box.client.wait("healthy", timeout=30).state == "succeeded"
    assert "no-such-program: No such file" in until(lambda: box.client.describe("broken").reason)


def test_pause_stops_the_processes_and_keeps_the_gpus(box):
    pid = box.sleeper("train", gpu=1)

    paused = box.client.pause("train")
    until(lambda: is_stopped(pid))
    assert (paused.state, paused.gpus, paused.emulated) == ("paused", {"a": [0]}, True)

    box.client.resume("train")
    until(lambda: not is_stopped(pid))


def test_an_evicted_job_runs_again_after_its_preemptor(box):
    first = box.sleeper("low", gpu=2)

    box.submit("high", "true", gpu=1, priority=1)

    until(lambda: len(box.log("low").split()) == 2)
    assert is_gone(first)
    assert box.client.describe("high").state == "succeeded"


def test_a_repeated_submission_gives_the_same_job(box):
    spec = {"name": "once", "run": "true"}
    first = box.client.submit(spec, idempotency_key="k")
    box.client.wait(first.id)

    assert box.client.submit(spec, idempotency_key="k").id == first.id
    with pytest.raises(Refused, match="idempotency key"):
        box.client.submit(spec | {"run": "false"}, idempotency_key="k")


def test_the_servers_refusal_names_the_line_and_applies_nothing(box):
    text = "type: job\nname: fine\nrun: sleep 9\n---\ntype: job\nname: huge\nrun: x\ngpu: 4\n"

    refused = box.cli("apply", "-f", "-", input=text)

    assert refused.returncode == 2
    assert refused.stderr.startswith("<stdin>:8: gpu: no node has 4 GPUs (the most is 2).")
    assert json.loads(box.cli("ps", "--json").stdout) == []


def test_what_get_prints_applies_unchanged(box):
    box.cli("apply", "-f", "-", input="type: job\nname: again\nrun: sleep 60\ngpu: 0.5\n")

    applied = box.cli("apply", "-f", "-", input=box.cli("get", "job", "again").stdout)

    assert applied.stdout == "job/again unchanged\n"
    assert "(emulated)" in box.cli("ps").stdout
    assert "H100:2 (emulated)" in box.cli("nodes").stdout
