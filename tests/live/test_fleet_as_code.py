import json
import shutil
import subprocess

import pytest

from harness.live import until
from tidelane.model.tickets import Ticket

QUEUES = "type: queue\nname: lab\n---\ntype: queue\nname: team\nparent: lab\nlimit: 2\n"
JOB = "type: job\nname: train\nqueue: team\nrun: sleep 600\n"


def test_a_folder_is_applied_compared_and_pruned(box, tmp_path):
    (tmp_path / "queues.yaml").write_text(QUEUES)
    (tmp_path / "job.yaml").write_text(JOB)
    box.cli("apply", "-f", tmp_path)
    box.reaches("train", "running")
    box.submit("by-hand", "sleep 600")
    assert box.cli("diff", "-f", tmp_path, "--prune", "--exit-code").returncode == 0

    (tmp_path / "job.yaml").unlink()
    (tmp_path / "queues.yaml").write_text("type: queue\nname: lab\nlimit: 4\n")

    shown = box.cli("diff", "-f", tmp_path, "--prune").stdout
    assert "queue/lab updated (if applied)\n  + limit: 4\n" in shown
    assert "job/train deleted, ending train (if applied)" in shown
    assert box.client.describe("train").state == "running"
    applied = box.cli("apply", "-f", tmp_path, "--prune", input="")
    assert "will be deleted, which ends running work: train" in applied.stderr
    assert [spec["name"] for spec in box.client.specs()] == ["lab", "by-hand"]


def test_a_delete_goes_on_past_what_is_gone_already(box, tmp_path):
    (tmp_path / "queues.yaml").write_text("type: queue\nname: kept\n---\ntype: queue\nname: gone")
    box.client.apply([{"type": "queue", "name": "kept"}])

    deleted = box.cli("delete", "-f", tmp_path)

    assert (deleted.returncode, deleted.stdout) == (1, "queue/kept deleted\n")
    assert 'there is no queue "gone"' in deleted.stderr


def test_an_upload_runs_in_a_copy_and_changed_files_make_a_changed_job(box, tmp_path):
    (tmp_path / "job.yaml").write_text("type: job\nname: up\nupload: true\nrun: cat a; touch b\n")

    for text in ("one", "two"):
        (tmp_path / "a").write_text(text)
        box.cli("apply", "-f", tmp_path)
        box.reaches("up", "succeeded")
        assert box.log("up") == text

    assert not (tmp_path / "b").exists()


def test_one_command_joins_a_machine(box):
    invited = box.cli("invite", "b", "--json")
    ticket = json.loads(invited.stdout)["ticket"]
    assert "Only this machine can reach" in invited.stderr
    elsewhere = {"TIDELANE_HOME": str(box.folder / "b")}

    box.start("b", "join", ticket, "--foreground", "--no-gpus", env=elsewhere)

    until(lambda: "b" in {node.name for node in box.client.nodes()})
    box.kill("b")


def test_no_machine_is_invited_to_a_pool_that_would_give_it_no_work(box):
    pool = {"type": "pool", "name": "k", "provider": "kubernetes"}
    box.client.apply([pool | {"kubeconfig": str(box.folder / "absent")}])

    status, answer = box.http(f"{box.access['url']}/api/v1/tickets", b'{"node": "c", "pool": "k"}')

    box.client.delete("pool", "k")
    assert (status, b"Name a hosts pool" in answer) == (422, True)


def test_a_mistyped_flag_is_refused_before_a_service_is_made_of_it(live):
    ticket = Ticket("http://127.0.0.1:1", "b", "once").written()

    for words in (["join", ticket, "--foreground", "--no-gpus"], ["unit", "agent"]):
        refused = live.cli(*words, "--lable=site=lab")
        assert (refused.returncode, "No such option" in refused.stderr) == (2, True)

    assert not live.home.exists()


def test_a_unit_finds_the_files_that_were_named_from_another_folder(live):
    unit = live.cli("unit", "server", "--tls-cert", "head.pem", "--tls-key=head.key").stdout

    assert f"--tls-cert {live.folder}/head.pem --tls-key={live.folder}/head.key\n" in unit


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(tmp_path):
    from tidelane.cli.systemd import HOMES, unit

    for role in HOMES:
        (tmp_path / f"{role}.service").write_text(unit(role, ["--label=note=100% of $HOME"]))

    checked = subprocess.run(
        ["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True
    )

    assert checked.returncode == 0
    assert str(tmp_path) not in checked.stderr
