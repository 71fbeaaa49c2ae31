import json
import socket

import pytest
import trustme

import tidelane


def test_a_request_without_a_token_is_refused_on_loopback_too(box):
    assert box.http(f"{box.access['url']}/api/v1/workloads", token="")[0] == 401
    assert (box.home / "client.json").stat().st_mode & 0o777 == 0o600


def test_the_api_describes_itself(box):
    description = json.loads(box.http(f"{box.access['url']}/api/v1/openapi.json")[1])

    assert "/api/v1/jobs" in description["paths"]


def test_a_member_acts_only_on_their_own_work(box):
    ada, bob = (tidelane.Client(box.access["url"], box.token(user)) for user in ("ada", "bob"))
    ada.submit({"name": "train", "run": "sleep 60"})

    with pytest.raises(tidelane.NotFound, match='Did you mean "ada/train"'):
        bob.cancel("train")
    with pytest.raises(tidelane.TidelaneError, match="belongs to ada"):
        bob.cancel("ada/train")


def test_an_open_service_gets_its_callers_own_keys_but_not_their_tidelane_tokens(box):
    url = box.serve(auth=False)

    def seen(token):
        return json.loads(box.http(url, token=token)[1])["headers"].get("Authorization")

    assert (seen(box.token("ada")), seen("sk-its-own")) == (None, "Bearer sk-its-own")


def test_an_agents_token_speaks_only_for_its_node(box):
    token = box.token("b", "agent")

    refused = box.cli("agent", "--name=c", "--no-gpus", env={"TIDELANE_TOKEN": token})

    assert refused.returncode == 1
    assert "does not speak for the node c" in refused.stderr
    assert box.http(f"{box.access['url']}/api/v1/workloads", token=token)[0] == 403


def test_a_remote_node_joins_over_tls(live):
    authority, pem, ca = trustme.CA(), live.folder / "server.pem", live.folder / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    live.start("server", "server", "--port=0", f"--tls-cert={pem}", f"--tls-key={pem}")
    remote = {
        "TIDELANE_HOME": str(live.folder / "remote"),
        "TIDELANE_URL": live.access["url"],
        "TIDELANE_TOKEN": live.cli("token", "create", "--user=far", "--role=agent").stdout.strip(),
    }

    assert "is not trusted" in live.cli("ps", env=remote).stderr
    live.start(
        "far", "agent", "--name=far", "--no-gpus", env=remote | {"TIDELANE_CA_FILE": str(ca)}
    )
    assert live.cli("run", "--", "printenv", "TIDELANE_NODE").stdout == "far\n"


def test_each_mishap_at_the_start_gets_one_clear_line(box, live):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        busy = live.cli("up", f"--port={port}", "--emulate-gpus=H100:1")
    second = box.cli("server", "--port=0")
    away = live.cli("ps", env={"TIDELANE_URL": f"http://127.0.0.1:{port}", "TIDELANE_TOKEN": "t"})
    bare = live.cli("agent", env={"CUDA_VISIBLE_DEVICES": ""})

    expected = ["is in use", "another server", "cannot reach the server", "--emulate-gpus"]
    for result, words in zip((busy, second, away, bare), expected, strict=True):
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
        assert words in result.stderr
