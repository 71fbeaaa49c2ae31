"""The gateway's /v1, keys and token counts, with real daemons and a double for the model server."""

import getpass
import http.client
import json
import signal
import sys
import urllib.request
from pathlib import Path

import pytest

import tidelane
from harness.live import until
from tidelane.model.errors import Refused

ADMIN = getpass.getuser()
CHAT = [sys.executable, str(Path(__file__).parents[1] / "harness/chat_double.py")]


def serve(cluster, name, **fields):
    """Returns the gateway's URL."""
    gateway = cluster.serve(name, run=CHAT, models=[name], **fields).rsplit("/", 2)[0]
    until(lambda: cluster.http(f"{gateway}/v1/models/{name}")[0] == 200)
    return gateway


def new_key(cluster, gateway, name, service, *options):
    made = cluster.cli("key", "create", name, "--service", service, *options)
    assert made.returncode == 0, made.stderr
    [key] = made.stdout.split()
    until(lambda: cluster.http(f"{gateway}/v1/models", token=key)[0] == 200)
    return key


def body(model, tokens=5, **fields):
    messages = [{"role": "user", "content": "a private prompt"}]
    return json.dumps(
        {"model": model, "messages": messages, "max_tokens": tokens} | fields
    ).encode()


def chat(cluster, gateway, key, *arguments, **fields):
    return cluster.http(f"{gateway}/v1/chat/completions", body(*arguments, **fields), key)


def printed(cluster, *command):
    return " ".join(cluster.cli(*command).stdout.split())


def report(cluster, by):
    rows = json.loads(cluster.http(f"{cluster.access['url']}/api/v1/reports/tokens?by={by}")[1])
    return {row[by]: (row["input_tokens"], row["output_tokens"]) for row in rows}


def test_tokens_reach_reports_statements_and_metrics(box):
    gateway = serve(box, "counted", model_aliases={"alias": "counted"})
    key = new_key(box, gateway, "acme", "counted")

    assert json.loads(chat(box, gateway, key, "alias")[1])["model"] == "counted"
    stream = chat(box, gateway, key, "counted", 2, stream=True)[1]
    box.http(f"{gateway}/{ADMIN}/counted/v1/chat/completions", body("counted", 10), key)

    assert stream.count(b"data:") == 3
    until(lambda: report(box, "key").get("acme") == (9, 17))
    assert report(box, "model")["counted"] == report(box, "service")[f"{ADMIN}/counted"] == (9, 17)
    assert f"acme {ADMIN} 3 9 17 0" in printed(box, "report", "tokens", "--by=key")
    assert f"acme {ADMIN} {ADMIN}/counted 3 9 17" in printed(box, "report", "cost")
    for chosen in ("--user=ada", "--period=last-year"):
        assert json.loads(box.cli("report", "cost", chosen, "--json").stdout)["tokens"] == []
    series = f'{{direction="output",served_model="counted",service="{ADMIN}/counted"}} 17'
    assert series in box.http(f"{box.access['url']}/metrics")[1].decode()


def test_a_key_opens_its_services_and_nothing_else(box):
    gateway = serve(box, "mine")
    serve(box, "other")
    key = new_key(box, gateway, "narrow", "mine")

    assert chat(box, gateway, key, "mine")[0] == 200
    assert chat(box, gateway, key, "other")[0] == 404
    assert box.http(f"{gateway}/{ADMIN}/other/", token=key)[0] == 403
    assert box.http(f"{box.access['url']}/api/v1/workloads", token=key)[0] == 401
    assert key not in box.cli("key", "list", "--json").stdout + box.cli("audit").stdout


def test_revoking_a_key_ends_its_streams_and_refuses_the_next(box):
    gateway = serve(box, "revoked")
    key = new_key(box, gateway, "leaked", "revoked")
    url, endless = f"{gateway}/v1/chat/completions", body("revoked", 10**6, stream=True)
    request = urllib.request.Request(url, endless, {"x-api-key": key})

    with urllib.request.urlopen(request, timeout=30) as stream:
        stream.readline()
        assert box.cli("key", "revoke", "leaked").stdout == "key leaked revoked\n"
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            stream.read()

    status, answer = chat(box, gateway, key, "revoked")
    assert (status, json.loads(answer)["error"]["code"]) == (401, "invalid_api_key")
    assert until(lambda: report(box, "key").get("leaked"))[1] > 0


def test_a_member_gets_no_name_key_or_traffic_of_another(box):
    gateway = serve(box, "taken")
    new_key(box, gateway, "theirs", "taken")
    token = box.token("mallory")
    mallory = tidelane.Client(box.access["url"], token)
    keys = f"{box.access['url']}/api/v1/keys"

    for claim in ({"models": ["taken"]}, {"model_aliases": {"taken": "mine"}}):
        with pytest.raises(Refused, match=f'{ADMIN}/taken already answers as "taken"'):
            mallory.apply(
                [{"type": "service", "name": "taken", "run": CHAT, "tier": "offline", **claim}]
            )
    wanted = json.dumps({"name": "k", "services": [f"{ADMIN}/taken"]}).encode()
    assert box.http(keys, wanted, token)[0] == 403
    assert box.http(keys, token=token) == (200, b"[]")
    assert box.http(f"{keys}/{ADMIN}:theirs", token=token, method="DELETE")[0] == 404


def test_one_file_can_move_a_name_between_services(box):
    def specs(holder):
        service = {"type": "service", "run": CHAT, "replicas": "0..1"}
        return [service | {"name": n, "models": ["moved"] * (n == holder)} for n in ("new", "old")]

    box.client.apply(specs("old"))

    assert [each.action for each in box.client.apply(specs("new"))] == ["updated", "updated"]


def test_probes_and_scrapes_start_no_replica_but_a_request_does(box):
    gateway = serve(box, "quiet", replicas="0..1", ready=0)

    for path in ("health", "metrics"):
        status, answer = box.http(f"{gateway}/{ADMIN}/quiet/{path}")
        assert (status, b"no replica is awake" in answer) == (503, True)

    assert "started" not in [each.event for each in box.client.describe("quiet").events]
    assert chat(box, gateway, None, "quiet")[0] == 200


def test_each_replica_can_be_scraped_and_that_pauses_no_job(box):
    serve(box, "scraped", replicas=2, ready=2, gpu=1, gpu_memory="40GiB")
    url = box.client.describe("scraped").url
    box.sleeper("train", gpu=2, gpu_memory="30GiB")

    def targets():
        return [each["labels"] for each in json.loads(box.http(f"{url}/-/replicas")[1])]

    until(lambda: len(targets()) == 2)
    pages = {box.http(f"{url}/metrics?replica={t['__param_replica']}") for t in targets()}

    assert [status for status, _ in pages] == [200, 200]
    assert box.http(url)[0] == 200
    assert until(lambda: box.client.describe("train").pauses) == 1


def test_limits_add_up_over_gateways_and_counts_outlast_the_server(live):
    live.up()
    first = serve(live, "chat")
    key = new_key(live, first, "small", "chat", "--tpm=10")
    log = live.folder / "access.log"
    live.start("second", "gateway", "--port=0", f"--access-log={log}", wait=False)
    second = live.processes["second"].stdout.readline().split()[-1]
    assert chat(live, first, key, "chat", 10_000)[0] == 200

    # A probe costs no tokens, so what the second gateway refuses was spent at the first.
    until(lambda: live.http(f"{second}/{ADMIN}/chat/health", token=key)[0] == 429)
    live.start("third", "gateway", "--port=0", wait=False)
    third = live.processes["third"].stdout.readline().split()[-1]
    until(lambda: live.http(f"{third}/{ADMIN}/chat/health", token=key)[0] == 429)

    port = live.access["url"].rpartition(":")[2]
    live.kill("server")
    assert chat(live, second, key, "chat")[0] == 429
    assert chat(live, second, None, "chat", 7)[0] == 200
    live.start("server", "server", f"--port={port}")
    until(lambda: report(live, "key") == {"small": (3, 10_000), "": (3, 7)})
    assert "small" in live.cli("key", "list").stdout

    assert chat(live, second, None, "chat", 1)[0] == 200
    live.signal("second", signal.SIGTERM)
    live.processes["second"].wait(30)
    assert report(live, "key")[""] == (6, 8)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(line["status"], line.get("key")) for line in lines[-3:]] == [
        (429, "small"),
        (200, None),
        (200, None),
    ]
    for secret in (key, live.access["token"], "private"):
        assert secret not in log.read_text()


def test_a_replica_that_drops_a_request_gives_the_error_of_the_url(box):
    gateway = serve(box, "dropping")

    status, answer = box.http(f"{gateway}/v1/chat/completions", body("dropping", hang_up=True))
    assert (status, json.loads(answer)["error"]["code"]) == (502, "bad_gateway")
    own_url = f"{gateway}/{ADMIN}/dropping/v1/chat/completions"
    status, answer = box.http(own_url, body("dropping", hang_up=True))
    assert (status, json.loads(answer)) == (502, {"error": "the replica dropped the connection."})
