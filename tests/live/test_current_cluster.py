"""Choosing a cluster with `tidelane login` and `use`, where no identity provider is needed."""

import tidelane
from tidelane.host.home import Access, Clusters


def test_a_client_stays_with_its_cluster_through_an_outage(box, live, monkeypatch):
    live.start("server", "server", "--port=0")
    live.submit("train", "true")
    box.submit("train", "true")
    box.reaches("train", "succeeded")
    monkeypatch.setenv("TIDELANE_HOME", str(live.home))
    client = tidelane.Client()
    live.client.cancel("train")

    live.kill("server")
    Clusters("other", {"other": Access(box.access["url"], box.access["token"])}).save()
    live.start("server")

    assert client.wait("train").state == "cancelled"


def test_up_says_that_commands_go_to_another_cluster(box, live):
    login = ("login", box.access["url"], "--name=prod", "--with-token")
    assert live.cli(*login, input=box.access["token"]).returncode == 0

    live.start("up", "up", "--port=0", "--no-gpus")
    assert any("another terminal" in line for line in live.processes["up"].stdout)

    assert 'go to prod. Run "tidelane use local"' in live.output("up")


def test_login_names_a_malformed_url_and_a_missing_token(live):
    malformed = live.cli("login", "http://[")
    silent = live.cli("login", "http://", "--with-token", input="")

    assert (malformed.returncode, "is not a URL" in malformed.stderr) == (2, True)
    assert (silent.returncode, "--with-token" in silent.stderr) == (2, True)
