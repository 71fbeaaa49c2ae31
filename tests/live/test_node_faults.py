"""What a node owes its jobs on a bad day: their logs, one copy of each, and its GPUs back."""

import json
import os
import signal
import sys

import psutil
import pytest

import tidelane
from harness.live import is_gone, until

DAEMONISE = (
    "(setsid env -i /bin/sh -c 'echo $$ >> workers; exec sleep 60' >/dev/null 2>&1 </dev/null &)"
)


def shim_of(live):
    (note,) = live.home.glob("agents/*/tasks/*/keeper.json")
    return psutil.Process(json.loads(note.read_text())["pid"])


def lines_in(path):
    return path.read_text().split() if path.exists() else []


def as_member(live, user="bob"):
    return tidelane.Client(live.access["url"], live.token(user))


def test_a_log_is_whole_when_the_job_opens_its_streams_by_name(box):
    line = "set -e; seq 200; echo warning > /dev/stderr; echo both | tee /dev/stdout; echo end"
    member = as_member(box)

    job = member.wait(member.submit({"name": "opens", "run": line}).id, timeout=30)

    assert job.state == "succeeded"
    assert box.log(job.id).split()[-204:] == [
        *map(str, range(1, 201)), "warning", "both", "both", "end"
    ]  # fmt: skip


def test_a_failed_launch_shows_its_paths_only_in_its_log(box):
    job = box.submit("private", ["/srv/merger-with-acme/train"])

    reason = until(lambda: as_member(box).describe(job.id).reason)

    assert "its program: No such file" in reason
    assert "acme" not in reason + str(as_member(box).describe(job.id).events)
    assert "/srv/merger-with-acme/train" in box.log(job.id)


def test_a_log_is_trimmed_while_server_and_agent_are_away(live):
    live.up(gateway=False)
    line = "echo $$; until [ -e go ]; do sleep 0.02; done; head -c 300M /dev/zero; echo end"
    live.submit("chatty", line)
    pid = int(until(lambda: live.log("chatty")))
    live.kill("server")
    live.kill("a")

    (live.folder / "go").touch()
    until(lambda: is_gone(pid), 60)

    (log,) = live.home.glob("agents/a/tasks/*/log")
    assert log.stat().st_size >= 299 << 20
    assert log.stat().st_blocks * 512 < 260 << 20
    log.unlink()


@pytest.mark.parametrize("also_killed", [(), ("agent",), ("forker",), ("agent", "forker")])
def test_a_daemonised_worker_ends_with_its_shim_before_the_job_runs_again(live, also_killed):
    live.up(gateway=False)
    look = "for pid in $(cat workers); do cut -d' ' -f3 /proc/$pid/stat >> seen; done 2>/dev/null"
    live.submit("ray", f"{look}; {DAEMONISE}; exec sleep 60", retries=1, gpu=1)
    (worker,) = until(lambda: lines_in(live.folder / "workers"))
    shim = shim_of(live)

    if "agent" in also_killed:
        live.kill("a")
    if "forker" in also_killed:
        shim.parent().kill()
    shim.kill()
    if also_killed == ("agent",):
        until(lambda: is_gone(int(worker)))
    if "agent" in also_killed:
        live.start("a")

    until(lambda: len(lines_in(live.folder / "workers")) == 2)
    assert set(lines_in(live.folder / "seen")) <= {"Z"}


def test_what_a_job_wrote_as_its_shim_died_is_in_its_log(live):
    live.up(gateway=False)
    line = "echo up; until [ -e go ]; do sleep 0.02; done; echo last; touch said; exec sleep 60"
    live.submit("train", line)
    until(lambda: live.log("train"))
    forker = (shim := shim_of(live)).parent()
    forker.suspend()
    shim.suspend()
    (live.folder / "go").touch()
    until((live.folder / "said").exists)

    shim.kill()
    forker.resume()

    assert "its shim was killed" in live.client.wait("train", timeout=30).reason
    assert live.log("train") == "up\nlast\n"


def test_a_job_whose_shim_was_frozen_can_be_cancelled(live):
    live.up(gateway=False)
    live.submit("train", "echo up; exec sleep 60")
    until(lambda: live.log("train"))
    shim_of(live).send_signal(signal.SIGSTOP)

    live.client.cancel("train")

    assert live.client.wait("train", timeout=20).state == "cancelled"


@pytest.mark.parametrize("broken", ["control.Control.furnish", "ladder.Ladder.run"])
def test_an_unexpected_error_in_the_agent_ends_that_task_in_words(live, tmp_path, broken):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'agent' in sys.orig_argv:\n"
        "    from tidelane.agent import control, ladder\n"
        f"    {broken} = lambda *_: 1 / 0\n"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    live.start("server", "server", "--port=0")
    live.start("a", "agent", "--name=a", "--emulate-gpus=H100:1", env={"PYTHONPATH": path})

    live.submit("train", "echo $$ >> pids; exec sleep 60", gpu=1)

    until(lambda: "its agent failed (ZeroDivisionError" in live.client.describe("train").reason, 20)
    assert all(is_gone(int(pid)) for pid in lines_in(live.folder / "pids"))


STUBBORN = {"run": "trap '' TERM; echo $$; exec sleep 60", "grace": "3650d", "gpu": 1}


def test_force_kills_jobs_that_are_stopping_already(box):
    jobs = [as_member(box).submit({"name": name, **STUBBORN}).id for name in ("one", "two")]
    pids = [int(until(lambda job=job: box.log(job)).split()[-1]) for job in jobs]
    assert box.client.cancel(jobs[0]).state == "stopping"

    done = box.cli("cancel", "--force", jobs[0], "no-such-job", jobs[1])

    assert done.returncode == 1
    assert "no-such-job" in done.stderr
    assert [box.client.wait(job, timeout=20).state for job in jobs] == ["cancelled"] * 2
    assert all(map(is_gone, pids))


def test_a_bound_that_is_set_while_a_job_runs_frees_its_gpu_for_a_service(live):
    live.up(gpus="H100:1")
    job = as_member(live).submit({"name": "hog", **STUBBORN})
    pid = int(until(lambda: live.log(job.id)).split()[-1])
    live.client.apply([{"type": "queue", "name": "default", "max_grace": "1s"}])

    live.serve(gpu=1)

    assert is_gone(pid)


def test_after_a_restore_a_job_starts_on_no_node_until_its_earlier_copy_is_gone(live):
    live.up(gpus="H100:1", gateway=False)
    live.sleeper("blocker", gpu=1)
    look = "for pid in $(cat copies); do [ -e /proc/$pid ] && touch overlap; done 2>/dev/null"
    fail_once = "[ -e failed ] || { touch failed; exit 1; }"  # So that the copies' ids differ.
    line = f"{fail_once}; {look}; trap '' TERM; echo $$ >> copies; exec sleep 60"
    live.submit("train", line, gpu=1, grace="8s", retries=1)
    assert live.cli("db", "backup", "backup.db").returncode == 0
    live.start("b", "agent", "--name=b", "--emulate-gpus=H100:1")
    until(lambda: lines_in(live.folder / "copies"))
    live.client.cancel("blocker")
    live.client.wait("blocker", timeout=30)
    port = live.access["url"].rpartition(":")[2]
    live.kill("server")

    database = f"--database=sqlite:///{live.folder}/restored.db"
    assert live.cli("db", "restore", "backup.db", database).returncode == 0
    live.start("server", "server", f"--port={port}", database)

    until(lambda: len(lines_in(live.folder / "copies")) == 2)
    assert not (live.folder / "overlap").exists()
