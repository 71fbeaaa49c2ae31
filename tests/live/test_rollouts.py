import json
import sys
from urllib.parse import urlsplit

import pytest

from harness.live import ECHO_SERVER, until

GOOD = {
    "type": "service",
    "name": "echo",
    "run": [sys.executable, ECHO_SERVER],
    "gpu": 2,
    "health": "/health",
    "env": {"VERSION": "1"},
}
ANSWERS_500 = """
import os, http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 500)
        self.send_header("Content-Length", "0")
        self.end_headers()
http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""
BAD = {
    "exited with code 127": {"run": "pyhton serve.py"},
    "no progress": {"run": "exec sleep 600", "rollout": {"progress_deadline": "2s"}},
    "of its requests": {"run": [sys.executable, "-c", ANSWERS_500]},
}


def spec_file(box, **fields):
    (path := box.folder / "echo.yaml").write_text(json.dumps(GOOD | fields))
    return path


def start(box, **fields):
    assert box.cli("apply", "-f", spec_file(box, **fields)).returncode == 0
    url = until(lambda: box.client.describe("echo").url)
    until(lambda: version_at(box, url) == "1")
    return url


def version_at(box, url):
    status, answer = box.http(url)
    return json.loads(answer)["version"] if status == 200 else None


def rollout(box, path="", token=None, method=None):
    url = f"{box.access['url']}/api/v1/workloads/{box.client.describe('echo').id}/rollout{path}"
    status, answer = box.http(url, token=token, method=method)
    return json.loads(answer) if status == 200 else status


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_update_of_a_lone_replica_with_no_spare_gpu_ends_with_the_old_one_serving(
    box, reason
):
    url, bad = start(box), spec_file(box, **BAD[reason])

    assert "causes a gap" in box.cli("diff", "-f", bad).stderr
    assert "causes a gap" in box.cli("apply", "-f", bad).stderr

    until(lambda: version_at(box, url) == "1" and rollout(box)["state"] == "rolled_back", 60)
    status = box.cli("rollout", "status", "echo", "--watch")
    assert (status.returncode, reason in status.stdout) == (1, True)
    again = box.cli("apply", "-f", bad)
    assert (again.stdout, version_at(box, url)) == ("service/echo skipped\n", "1")


def test_a_canary_gets_its_share_of_the_requests(box):
    url = start(box, gpu=1)

    update = spec_file(box, gpu=1, env={"VERSION": "2"}, rollout={"canary": "25%"})
    assert box.cli("apply", "-f", update).stderr == ""

    until(lambda: version_at(box, url) == "2")
    versions = [version_at(box, url) for _ in range(200)]
    assert set(versions) == {"1", "2"}
    assert 20 <= versions.count("2") <= 80


def test_undo_goes_back_after_a_restart_and_only_for_its_owner(box):
    url = start(box, gpu=1)
    assert "no earlier revision" in box.cli("rollout", "undo", "echo").stderr
    box.cli("apply", "-f", spec_file(box, gpu=1, env={"VERSION": "2"}, rollout={"pause": "0s"}))
    assert box.cli("rollout", "status", "echo", "--watch").returncode == 0
    port = urlsplit(box.access["url"]).port
    box.kill("server")
    box.start("server", "server", f"--port={port}")
    other = box.token("grace")

    assert rollout(box, "/undo", other, "POST") == 403
    assert rollout(box, "/undo?to_revision=7", method="POST") == 422
    assert [each["spec"] for each in rollout(box, "/history", other)] == [None, None]
    assert box.cli("rollout", "undo", "echo").stdout == "service/echo rolled back\n"

    until(lambda: version_at(box, url) == "1")
    history = json.loads(box.cli("rollout", "history", "echo", "--json").stdout)
    assert [(each["state"], each["changed"]) for each in history] == [
        ("current", []),
        ("rolled_back", ["env", "rollout"]),
    ]
    assert "undone by" in box.cli("rollout", "history", "echo").stdout
