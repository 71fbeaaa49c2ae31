"""Declared outputs, and `tidelane cp`."""

import os
import sys
from pathlib import Path

import pytest

from harness.live import until
from harness.teams import User
from tidelane.model.errors import Forbidden, NotFound, Refused


def files_in(folder):
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def cp(box, *arguments, **options):
    done = box.cli("cp", *arguments, **options)
    return done.returncode, done.stdout + done.stderr


def test_the_outputs_of_an_uploaded_job_outlive_its_copy(box, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/weights").write_bytes(weights := os.urandom(9 << 20))
    (tmp_path / "code/job.yaml").write_text(
        "type: job\nname: train\nupload: true\noutputs: [model.pt, 'runs/*.csv', latest, absent]\n"
        "run: pwd; mkdir runs step-2; mv weights model.pt; echo 1 | tee runs/a.csv runs/b.txt"
        " step-2/state >/dev/null; ln -s step-2 latest; exit 3\n"
    )
    assert box.cli("apply", "-f", tmp_path / "code/job.yaml").returncode == 0
    box.reaches("train", "failed")
    workdir, remark = box.log("train").splitlines()

    assert cp(box, "train:", tmp_path / "all") == (0, "Copied 4 files, 9.4 MB.\n")
    assert cp(box, "train:runs/a.csv", tmp_path / "one.csv")[0] == 0

    assert files_in(tmp_path / "all") == {
        "model.pt": weights,
        "runs/a.csv": b"1\n",
        "step-2/state": b"1\n",
    }
    assert (tmp_path / "all/latest/state").read_text() == (tmp_path / "one.csv").read_text()
    assert remark == "tidelane: outputs: not kept: absent: the job made no such file"
    assert not Path(workdir).exists()


def test_a_cancelled_job_keeps_what_it_saved_as_it_stopped(box, tmp_path):
    saving = "trap 'echo saved > state; exit' TERM; echo ready; sleep 600 & wait"
    box.submit("stopped", saving, workdir=str(tmp_path), outputs="state")
    until(lambda: box.log("stopped"))

    box.client.cancel("stopped")
    box.reaches("stopped", "cancelled")

    assert b"saved\n" in User(box).get("/workloads/stopped/outputs", answer=bytes)


def test_outputs_stay_inside_the_workdir_and_with_their_owner(box, tmp_path):
    ada, bob = User(box, "ada"), User(box, "bob")
    for path in ("../x", "/etc/passwd", "a/../../x", ""):
        with pytest.raises(Refused, match="not inside the workdir"):
            ada.submit("out", outputs=[path])
    (tmp_path / "work").mkdir()
    (tmp_path / "private").write_text("not a result")
    links = "ln -s .. up; ln -s ../private direct; mkdir kept; ln -s ../../private kept/inner"
    outputs = ["up/private", "up/*", "direct", "kept", ".*"]
    box.submit("links", links, workdir=str(tmp_path / "work"), outputs=outputs)
    job = box.reaches("links", "succeeded")

    assert b"not a result" not in User(box).get("/workloads/links/outputs", answer=bytes)
    assert "direct: it is a link out of the workdir" in box.log("links")
    with pytest.raises(NotFound, match="kept no"):
        User(box).get("/workloads/links/outputs?path=../../private")
    with pytest.raises(Forbidden, match="belongs to"):
        bob.get(f"/workloads/{job.id}/outputs")


@pytest.mark.skipif(os.geteuid() != 0, reason="only a root agent tells users apart")
def test_outputs_are_read_with_the_rights_of_their_owner(box, tmp_path):
    (tmp_path / "roots").write_text("for root alone")
    tmp_path.chmod(0o700)
    ada = User(box, "ada")

    ada.submit("look", "echo hers > own", workdir=str(tmp_path), outputs=["roots", "own"])
    ada.client.wait("look")

    kept = ada.get("/workloads/look/outputs", answer=bytes)
    assert (b"hers" in kept, b"for root alone" in kept) == (True, False)


def test_outputs_wait_out_the_server_and_the_agent_and_keep_to_the_limit(live, tmp_path):
    live.start("server", "server", "--port=0", env={"TIDELANE_OUTPUTS_SIZE": "1MiB"})
    live.start("a", "agent", "--name=a", "--emulate-gpus=H100:1")
    work = "until [ -e go ]; do sleep 0.05; done; head -c 2000000 /dev/zero > big; echo 1 > small"
    live.submit("late", work, outputs=["big", "small"])
    live.reaches("late", "running")

    live.kill("server")
    (live.folder / "go").touch()
    until(lambda: "cannot send the outputs" in live.output("a"))
    live.kill("a")
    live.start("server")
    live.start("a")
    live.reaches("late", "succeeded")

    assert cp(live, "late:", tmp_path / "back")[0] == 0
    assert files_in(tmp_path / "back") == {"small": b"1\n"}
    assert "not kept: big: outputs may hold 1MiB in all" in live.log("late")


def test_cp_copies_both_ways_while_a_job_runs(box, tmp_path):
    (data := tmp_path / "data/deep").mkdir(parents=True)
    (data / "a b'$c").write_bytes(os.urandom(3 << 20))
    (data / "empty").touch()
    (work := tmp_path / "work").mkdir()
    box.sleeper("shell", workdir=str(work))
    box.reaches("shell", "running")

    assert cp(box, tmp_path / "data", "shell:") == (0, "Copied 2 files, 3.1 MB.\n")
    assert cp(box, data / "empty", "shell:data/-renamed")[0] == 0
    assert cp(box, "shell:data", tmp_path / "back")[0] == 0

    assert files_in(tmp_path / "back") == files_in(tmp_path / "data") | {"-renamed": b""}
    assert cp(box, "shell:none", tmp_path) == (
        1,
        "tidelane: shell: there is no none in its workdir.\n",
    )
    assert cp(box, "--max-size=1MiB", data, "shell:")[0] == 2


def test_cp_stays_inside_the_workdir_and_out_of_the_jobs_of_others(box, tmp_path):
    for folder in ("work", "beside", "mine/out"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "mine/out/file").write_text("x")
    (tmp_path / "work/out").symlink_to("../beside")
    box.sleeper("shell", workdir=str(tmp_path / "work"))
    job, mine = box.reaches("shell", "running"), tmp_path / "mine"

    assert cp(box, "shell:../beside", mine)[0] == 2
    assert "leads out of its workdir" in cp(box, "shell:out", mine)[1]
    assert "leads out of its workdir" in cp(box, mine, "shell:out/new")[1]
    assert "belongs to" in cp(box, f"{job.id}:", mine, env=User(box, "bob").env)[1]
    assert cp(box, mine / "out", "shell:")[0] == 0

    assert not os.listdir(tmp_path / "beside")


def test_two_stars_match_any_depth_and_follow_no_link(box, tmp_path):
    (work := tmp_path / "work").mkdir()
    making = "mkdir -p m/a/b; touch m/0.csv m/a/1.csv m/a/b/2.csv m/x; ln -s . m/l; ln -s . m/k"
    box.submit("deep", making, workdir=str(work), outputs=["m/**/*.csv", "m/**x"])
    box.reaches("deep", "succeeded")

    assert cp(box, "deep:", tmp_path / "all")[0] == 0

    assert set(files_in(tmp_path / "all")) == {"m/0.csv", "m/a/1.csv", "m/a/b/2.csv", "m/x"}


def test_a_link_that_is_named_is_copied_as_what_it_leads_to(box, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "step-2").mkdir()
    (work / "step-2/state").write_text("saved")
    for name, goal in {
        "latest": work / "step-2",
        "best": "latest/state",
        "out": sys.executable,
    }.items():
        (work / name).symlink_to(goal)
    box.sleeper("linked", workdir=str(work), outputs=["latest", "best"])
    box.reaches("linked", "running")

    assert cp(box, "linked:best", tmp_path / "early")[0] == 0
    assert cp(box, "linked:out", tmp_path) == (
        1,
        "tidelane: linked: out leads out of its workdir.\n",
    )
    box.client.cancel("linked")
    box.reaches("linked", "cancelled")
    assert cp(box, "linked:best", tmp_path)[0] == cp(box, "linked:latest", tmp_path)[0] == 0

    copies = [(tmp_path / name).read_text() for name in ("early", "best", "latest/state")]
    assert copies == ["saved"] * 3


def test_a_destination_that_ends_in_a_slash_is_a_folder(box, tmp_path):
    (work := tmp_path / "work").mkdir()
    (file := tmp_path / "file").write_text("x")
    box.sleeper("slash", workdir=str(work))
    box.reaches("slash", "running")

    assert cp(box, file, "slash:new/")[0] == 0

    assert files_in(work) == {"new/file": b"x"}
    assert cp(box, "slash:new", f"{file}/below/") == (
        2,
        f"cannot make {file}/below/: Not a directory.\n",
    )


def test_cp_says_when_it_gives_the_outputs_of_an_earlier_attempt(box, tmp_path):
    (work := tmp_path / "work").mkdir()
    twice = "[ -e state ] || { echo old > state; exit 1; }; echo new > state; echo again; sleep 600"
    box.submit("twice", twice, workdir=str(work), outputs="state", retries=1)
    until(lambda: "again" in box.log("twice"))
    box.client.pause("twice")
    box.reaches("twice", "paused")

    code, said = cp(box, "twice:state", tmp_path)

    assert (code, (tmp_path / "state").read_text()) == (0, "old\n")
    assert "twice is paused, so these are the outputs of an earlier attempt" in said
