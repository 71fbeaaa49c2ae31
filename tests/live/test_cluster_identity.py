"""A server on the wrong database knows none of the running work, and must not end it."""

import re
import subprocess

from harness.live import is_gone, until

AGENT = ("agent", "--name=a", "--emulate-gpus=H100:2")


def serve(live, database):
    if "server" in live.processes:
        live.kill("server")
    live.start("server", "server", "--port=0", f"--database=sqlite:///{live.folder}/{database}")


def busy_node(live):
    serve(live, "real.db")
    live.start("a", *AGENT)
    return live.sleeper("train", gpu=1)


def refusal(live):
    live.start("a", wait=False)
    assert live.processes["a"].stdout.readline() == ""
    assert live.processes["a"].wait() == 1
    return " ".join(live.output("a").split())


def runs_a_job(live):
    return live.client.wait(live.submit("next", "true", gpu=1).id, timeout=60).exit_code == 0


def test_an_agent_and_a_gateway_wait_out_a_server_on_another_database(live):
    pid = busy_node(live)
    live.start("gateway", "gateway", "--port=0")
    url, token = live.serve(), live.access["token"]

    serve(live, "empty.db")

    until(lambda: all("another cluster" in live.output(name) for name in ("a", "gateway")))
    assert live.client.nodes() == []
    assert live.http(url, token=token)[0] == 200
    serve(live, "real.db")
    assert runs_a_job(live)
    assert not is_gone(pid)


def test_an_agent_that_starts_in_another_cluster_says_how_to_move_it(live):
    pid = busy_node(live)
    live.kill("a")
    serve(live, "empty.db")

    message = refusal(live)

    assert "--database" in message
    assert not is_gone(pid)
    subprocess.run(re.search("echo .*", message)[0], shell=True, check=True)
    live.start("a")
    until(lambda: is_gone(pid))


def test_work_from_before_an_upgrade_is_not_handed_to_a_server_that_never_knew_its_node(live):
    pid = busy_node(live)
    live.kill("a")
    (live.home / "agents/a/cluster").unlink(missing_ok=True)
    serve(live, "empty.db")

    assert "another cluster" in refusal(live)

    serve(live, "real.db")
    live.start("a")
    assert runs_a_job(live)
    assert not is_gone(pid)


def test_a_restored_backup_is_the_same_cluster(live):
    pid = busy_node(live)
    live.cli("db", "backup", "monday.db", f"--database=sqlite:///{live.folder}/real.db")
    live.cli("db", "restore", "monday.db", f"--database=sqlite:///{live.folder}/restored.db")

    serve(live, "restored.db")

    assert runs_a_job(live)
    assert not is_gone(pid)
