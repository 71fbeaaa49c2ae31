import json
import os
import pty
import signal
import subprocess
import sys
from functools import partial
from multiprocessing.connection import wait

from harness.live import until

LEAVE_FULL_SCREEN = b"\x1b[?1049l"


def get(box, path, **options):
    return box.http(box.access["url"] + path, **options)


def test_probes_need_no_token_and_metrics_do(box):
    statuses = [get(box, path, token="")[0] for path in ("/healthz", "/readyz", "/metrics")]

    assert statuses == [200, 200, 401]
    until(lambda: b'tidelane_nodes{pool="",state="ready"} 1' in get(box, "/metrics")[1])


def test_quotas_of_cpu_and_memory_are_scraped_in_cores_and_bytes(box):
    quota = {"guarantee": {"cpu": 1}, "limit": {"memory": "1GiB"}}
    box.client.apply([{"type": "queue", "name": "lab", **quota}])
    box.sleeper("small", queue="lab", cpu=0.5, memory="64MiB")

    lines = map(str.split, get(box, "/metrics")[1].decode().splitlines())
    samples = {w[0]: float(w[1]) for w in lines if w[0].startswith("tidelane_queue_resource_")}

    assert samples == {
        f'tidelane_queue_resource_{name}{{queue="lab",resource="{resource}"}}': value
        for name, resource, value in [
            ("used", "cpu", 0.5),
            ("used", "memory", 64 << 20),
            ("guaranteed", "cpu", 1),
            ("guaranteed", "memory", 0),
            ("limit", "memory", 1 << 30),
        ]
    }


def test_top_shows_a_job_giving_way(box):
    box.sleeper("borrower", gpu=2)
    box.sleeper("urgent", gpu=2, priority=1)
    until(lambda: json.loads(get(box, "/api/v1/overview")[1])["gpus"]["training"] == 2)

    lines = [line.split() for line in box.cli("top").stdout.splitlines()]

    assert lines[0][:3] == ["2", "emulated", "GPUs"]
    assert ["borrower", "evict", "1"] in [words[:3] for words in lines]


def test_top_in_a_terminal_follows_the_fleet_outlasts_an_outage_and_ends_on_ctrl_c(live):
    live.start("server", "server", "--port=0")
    screen, terminal = pty.openpty()
    command, env = [sys.executable, "-m", "tidelane", "top"], live.env | {"TERM": "xterm"}
    # A shell's background jobs ignore Ctrl-C, and the tests may run as one.
    as_typed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    top = subprocess.Popen(command, env=env, stdout=terminal, preexec_fn=as_typed)
    live.processes["top"] = top
    os.close(terminal)
    top.stdout, seen = os.fdopen(screen, "rb", buffering=0), bytearray()

    def shows(text):
        if wait([screen], 0):
            seen.extend(top.stdout.read(1 << 16))
        return text in seen

    until(lambda: shows(b"No node has joined yet"))
    live.start("a", "agent", "--name=a", "--emulate-gpus=H100:2")
    until(lambda: shows(b"2 emulated GPUs"))
    live.kill("server")
    until(lambda: shows(live.access["url"].encode()))
    top.send_signal(signal.SIGINT)

    until(lambda: shows(LEAVE_FULL_SCREEN))
    assert top.wait(30) == 0


def test_the_dashboard_serves_its_own_files_and_no_others(box):
    assert b"<title>Tidelane</title>" in get(box, "/", token="")[1]
    assert get(box, "/assets/main.js", token="")[0] == 200
    assert get(box, "/assets/report.py", token="")[0] == 404


def test_a_server_can_log_what_happens_as_json(live):
    env = {"TIDELANE_LOG_FORMAT": "json", "TIDELANE_LOG_LEVEL": "debug"}
    live.start("server", "server", "--port=0", env=env)

    job = live.submit("train", "true")

    lines = [json.loads(line) for line in live.output("server").splitlines()]
    assert [(line["event"], line["workload_id"]) for line in lines if "event" in line] == [
        ("submitted", job.id)
    ]
