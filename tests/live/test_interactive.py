import json
import os
import subprocess
import sys
import urllib.request

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from harness import notebook
from harness.live import is_gone, is_stopped, until
from harness.teams import User
from tidelane.host.listening import free_port


def entering(box, *arguments, env=None, **streams):
    command = [sys.executable, "-m", "tidelane", "exec", *arguments]
    return subprocess.Popen(command, env=box.env | (env or {}), **streams)


def test_exec_runs_a_command_as_the_job_would_and_only_for_its_owner(box):
    ada = User(box, "ada")
    ada.submit("work", "id -u; exec sleep 600", gpu=1, env={"WORD": "hello"})
    uid = until(lambda: ada.log("work")).strip()
    until(lambda: ada.state("work") == "running")
    line = 'echo "$WORD $(id -u) $PWD ${#CUDA_VISIBLE_DEVICES}"; wc -c; echo oops >&2; exit 7'

    done = box.cli("exec", "work", "--", "sh", "-c", line, input="x" * 300_000, env=ada.env)
    other = box.cli("exec", "ada/work", "--", "true", input="", env=User(box, "bob").env)

    assert (done.returncode, done.stdout, done.stderr) == (
        7,
        f"hello {uid} / 1\n300000\n",
        "oops\n",
    )
    assert (other.returncode, "belongs to ada" in other.stderr) == (1, True)
    assert [e["outcome"] for e in User(box).get("/audit", limit=3) if e["action"] == "exec"] == [
        "entered",
        "forbidden",
    ]


def test_a_command_that_is_not_there_is_named_as_that(box):
    box.sleeper("work")
    box.reaches("work", "running")

    done = box.cli("exec", "work", "--", "nonesuch", input="")

    assert (done.returncode, done.stderr) == (127, "tidelane: nonesuch: command not found\n")


def test_a_shell_has_a_terminal_and_is_paused_and_ended_with_its_job(box):
    box.sleeper("work", grace="10m")
    box.reaches("work", "running")
    ours, theirs = os.openpty()
    pid_file = box.folder / "shell.pid"
    with entering(box, "work", stdin=theirs, stdout=theirs, stderr=theirs) as shell:
        os.write(ours, b"test -t 0 && echo $$ > shell.pid\n")
        pid = int(until(lambda: pid_file.exists() and pid_file.read_text()))

        box.client.pause("work")
        until(lambda: is_stopped(pid))
        box.client.cancel("work")

        box.reaches("work", "cancelled")
        assert shell.wait(30) != 0
    until(lambda: is_gone(pid))
    os.close(ours), os.close(theirs)


def test_revoking_a_token_ends_its_shell(box):
    box.sleeper("work")
    job, visitor = box.reaches("work", "running"), User(box, "visitor", role="admin")
    command = (job.id, "--", "sh", "-c", "echo $$; exec sleep 600")
    with entering(
        box, *command, env=visitor.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as shell:
        pid = int(shell.stdout.readline())

        User(box).call("DELETE", "/tokens/visitor")

        assert shell.wait(30) == 1
    until(lambda: is_gone(pid))


@pytest.fixture
def url(box):
    box.submit("notebook", [sys.executable, notebook.__file__], port=free_port())
    found = until(lambda: box.client.describe("notebook").url)
    until(lambda: box.http(found)[0] == 200)
    return found


def test_a_port_is_open_to_its_owner_by_token_or_by_link(box, url):
    owner = box.client.describe("notebook").owner
    strangers = [box.token("bob"), box.token(owner, "viewer")]
    link = User(box).get("/workloads/notebook/link")["url"]
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
    browser = urllib.request.build_opener(*handlers)

    by_token = json.loads(box.http(f"{url}/tree?a=1")[1])
    by_link = json.load(browser.open(link))
    whole = json.load(browser.open(f"{url}/-/lab"))

    assert (by_token["path"], by_link["path"]) == ("/tree?a=1", "/")
    assert url.endswith(whole["path"].removesuffix("/-/lab"))
    assert not {"Authorization", "Cookie"} & {*by_token["headers"], *by_link["headers"]}
    assert box.http(url, token="")[0] == box.http(f"{link[:-1]}x", token="")[0] == 401
    until(lambda: [box.http(url, token=token)[0] for token in strangers] == [403, 403])


def test_two_notebooks_that_ask_for_one_port_each_get_their_own(box, url):
    port = box.client.describe("notebook").spec["port"]
    box.submit("second", f"{sys.executable} -m http.server --bind 127.0.0.1 $PORT", port=port)
    second = until(lambda: box.client.describe("second").url)

    until(lambda: b"Directory listing" in box.http(f"{second}/")[1])

    assert json.loads(box.http(url)[1])["path"] == "/"


@pytest.mark.skipif(os.geteuid() != 0, reason="only a root agent tells users apart")
def test_naming_the_port_of_another_users_job_does_not_reach_it(box, url):
    bob = User(box, "bob")
    bob.submit("same", port=box.client.describe("notebook").spec["port"])
    until(lambda: bob.state("same") == "running")
    own = bob.client.describe("same").url
    until(lambda: box.http(own, token=bob.token)[0] not in (401, 404, 503))

    status, answer = box.http(own, token=bob.token)

    assert (status, b"another user has port" in answer) == (502, True)


def test_a_websocket_passes_through_until_its_token_is_revoked(box, url):
    visitor, job = User(box, "visitor", role="admin"), box.client.describe("notebook")
    until(lambda: box.http(url, token=visitor.token)[0] == 200)
    cookie = {"Cookie": visitor.get(f"/workloads/{job.id}/link")["url"].partition("?")[2]}
    target = {"uri": f"ws{url[4:]}/socket", "additional_headers": cookie, "proxy": None}

    with pytest.raises(InvalidStatus, match="401"):
        connect(**target, origin="http://another.example")
    with connect(**target, subprotocols=["kernel"]) as socket:
        for message in ("text", os.urandom(200_000)):
            socket.send(message)
            assert socket.recv(30) == message
        assert socket.subprotocol == "kernel"

        User(box).call("DELETE", "/tokens/visitor")
        with pytest.raises(ConnectionClosed):
            socket.recv(30)


def test_an_idle_job_is_warned_and_then_ended(box):
    box.submit("idle", "sleep 600", gpu=1, idle_timeout="2s")

    ended = box.reaches("idle", "cancelled")

    assert ended.reason == "it was idle for 2s"
    assert [event.event for event in ended.events][-2:] == ["warned", "finished"]
    until(lambda: "tidelane: it is idle, and will be ended in 1s" in box.log("idle"))
