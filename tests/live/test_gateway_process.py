"""The gateway as a process: both hops' time-outs, WebSockets, probes, stopping and workers."""

import http.client
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from harness import streaming_server
from harness.live import is_gone, is_stopped, until
from tidelane.host.listening import free_port

STREAMING = [sys.executable, streaming_server.__file__]


def get(url):
    """The answer, with its body still unread."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    connection.request("GET", url.partition(parts.netloc)[2], headers={"Connection": "close"})
    return connection.getresponse()


def root(url):
    return f"http://{urlsplit(url).netloc}"


@pytest.mark.parametrize("gateway", ["running", "frozen"])
def test_a_caller_who_does_not_read_cannot_keep_a_job_paused(box, gateway):
    gpus = {"gpu": 2, "gpu_memory": "30GiB"}
    url = box.serve(gateway, run=STREAMING, auth=False, request_timeout="2s", **gpus)
    job = box.sleeper(f"train-{gateway}", **gpus)

    with closing(get(f"{url}/endless")):
        assert is_stopped(job)
        if gateway == "frozen":
            box.signal("gateway", signal.SIGSTOP)
        try:
            until(lambda: not is_stopped(job))
        finally:
            box.signal("gateway", signal.SIGCONT)


def test_a_replica_that_does_not_answer_gives_504(box):
    url = box.serve("slow", request_timeout="1s")
    status, body = box.http(f"{url}/?sleep=30", b"hello")
    assert (status, b"request_timeout" in body) == (504, True)


def test_a_websocket_reaches_a_replica_and_needs_a_token(box):
    url = box.serve("sockets", run=STREAMING).replace("http", "ws", 1) + "/ws"
    options = {"subprotocols": ["realtime"], "proxy": None}
    token = {"Authorization": f"Bearer {box.access['token']}"}

    with connect(url, additional_headers=token, **options) as socket:
        for message in ("hello", "tide " * 150_000):
            socket.send(message)
            assert socket.recv(30) == message
        assert socket.subprotocol == "realtime"
    assert socket.close_code == 1000
    with pytest.raises(InvalidStatus, match="401"):
        connect(url, **options)


def test_requests_that_wait_for_a_deleted_service_are_refused(box):
    spec = {"run": "echo started; sleep 600", "replicas": "0..1", "queue_timeout": "50s"}
    url = box.serve("never", ready=0, **spec)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(box.http, url, b"hello")
        until(lambda: "started" in box.cli("logs", "never").stdout)  # Only demand starts it.
        box.client.cancel("never")
        assert waiting.result(30)[0] == 404


def test_a_gateway_without_routes_is_alive_but_not_ready(live):
    port, no_server = free_port(), f"http://127.0.0.1:{free_port()}"
    access = {"TIDELANE_URL": no_server, "TIDELANE_TOKEN": "none"}
    live.start("gateway", "gateway", f"--port={port}", env=access, wait=False)
    until(lambda: "waiting for the server" in live.output("gateway"))

    assert get(f"http://127.0.0.1:{port}/healthz").status == 200
    assert get(f"http://127.0.0.1:{port}/readyz").status == 503
    live.signal("gateway", signal.SIGTERM)
    assert live.processes["gateway"].wait(30) == 0


def start(live, *flags):
    live.up(gateway=False).start("gateway", "gateway", "--port=0", *flags)
    return live.serve(auth=False)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_stopped_gateway_fails_its_readiness_and_finishes_its_streams(live, workers):
    url, go = start(live, f"--workers={workers}"), live.folder / "go"
    assert get(f"{root(url)}/readyz").status == 200
    stream = get(f"{url}/events?go={go}")
    assert stream.readline() == b"data: first\n"

    def readiness():
        try:
            return get(f"{root(url)}/readyz").status
        except ConnectionError:  # A worker without streams has just left.
            return None

    live.signal("gateway", signal.SIGTERM)
    until(lambda: readiness() == 503)
    go.touch()

    assert stream.read() == b"\ndata: second\n\n"
    assert live.processes["gateway"].wait(30) == 0


@pytest.mark.parametrize("how", ["--drain-timeout=1s", "--workers=1", "--workers=2"])
def test_a_time_out_or_a_second_signal_ends_the_wait_for_streams(live, how):
    stream = get(f"{start(live, how)}/events?go={live.folder / 'never'}")
    gateway = live.processes["gateway"]

    gateway.terminate()
    until(lambda: gateway.poll() is not None or ("workers" in how and gateway.terminate()))

    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        stream.read()


def test_workers_share_the_port_are_replaced_and_end_with_their_parent(live):
    url = start(live, "--workers=2")
    parent = psutil.Process(live.processes["gateway"].pid)
    first, second = parent.children()

    first.kill()
    until(lambda: len({second, *parent.children()} - {first}) == 2)
    answers = [json.load(get(f"{url}/{number}"))["path"] for number in range(20)]
    assert answers == [f"/{number}" for number in range(20)]
    second_gateway = live.cli("gateway", "--workers=2", f"--port={urlsplit(url).port}")
    assert "is in use" in second_gateway.stderr

    workers = parent.children()
    live.kill("gateway")
    until(lambda: all(is_gone(worker.pid) for worker in workers))


def test_the_demand_of_workers_adds_up(live):
    live.up(gateway=False).start("gateway", "gateway", "--port=0", "--workers=2")
    url = live.serve(auth=False, replicas="1..2", concurrency=15)
    until(lambda: all(get(url).status == 200 for _ in range(20)))

    with ThreadPoolExecutor(16) as pool:
        streams = [pool.submit(get, f"{url}/events?go={live.folder / 'go'}") for _ in range(16)]
        until(lambda: live.client.describe("echo").ready == 2)
        assert [stream.result().status for stream in streams] == [200] * 16
        (live.folder / "go").touch()


def test_workers_pass_on_the_servers_refusal(live):
    live.start("server", "server", "--port=0")
    viewer = {"TIDELANE_TOKEN": live.token("ada", "viewer")}
    done = live.cli("gateway", "--port=0", "--workers=2", env=viewer)
    assert done.returncode
    assert done.stderr.count("needs a token with the role gateway") == 1
