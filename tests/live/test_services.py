import json
import os
import signal
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from harness.live import is_stopped, until


def ask(box, url, body=None):
    status, answer = box.http(url, body)
    assert status == 200, answer
    return json.loads(answer)


def test_a_request_arrives_as_it_was_sent_but_for_the_token(box):
    url = box.serve()

    answer = ask(box, f"{url}/a%2Fb?q=1%202", b'{"prompt": 1}')

    assert (answer["path"], answer["body"]) == ("/a%2Fb?q=1%202", '{"prompt": 1}')
    assert not [
        name for name in answer["headers"] if name.startswith(("Authorization", "Tidelane"))
    ]
    assert box.http(url, token="wrong")[0] == 401


def test_a_request_finds_the_job_stopped_even_while_the_server_is_frozen(box):
    url = box.serve(gpu=2, gpu_memory="40GiB")
    pid = box.sleeper("train", gpu=1, gpu_memory="30GiB")

    box.signal("server", signal.SIGSTOP)
    try:
        assert ask(box, f"{url}/?look={pid}")["states"] == ["T"]
        until(lambda: not is_stopped(pid))
    finally:
        box.signal("server", signal.SIGCONT)
    assert until(lambda: box.client.describe("train").pauses) == 1


def test_events_are_passed_on_as_they_come(box):
    url, go = box.serve(auth=False), box.folder / "go"

    with urllib.request.urlopen(f"{url}/events?go={go}", timeout=30) as stream:
        assert stream.read(13) == b"data: first\n\n"
        go.touch()
        assert stream.read() == b"data: second\n\n"


def test_a_service_starts_from_zero_evicts_a_job_and_gives_the_gpus_back(box):
    box.sleeper("train", gpu=2)
    url = box.serve(ready=0, gpu=1, replicas="0..1", idle_timeout="200ms")

    ask(box, f"{url}/?sleep=2")

    until(lambda: len(box.log("train").split()) == 2)
    assert box.client.describe("train").restarts == 1


def test_a_rollout_drops_no_request_even_with_no_spare_gpu(box):
    url, done = box.serve(gpu=2, env={"VERSION": "1"}), threading.Event()

    def keep_asking():
        for _ in range(2000):
            if done.is_set() or ask(box, f"{url}/?sleep=0.02", b"x")["version"] == "2":
                return True
        return False

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(keep_asking) for _ in range(4)]
        try:
            box.serve(gpu=2, env={"VERSION": "2"})
            assert all(caller.result() for caller in callers)
        finally:
            done.set()


def test_a_replica_that_dies_or_sickens_is_replaced(box):
    url = box.serve()
    first = ask(box, url)["pid"]

    os.kill(first, signal.SIGKILL)
    until(lambda: "failed" in [event.event for event in box.client.describe("echo").events])
    second = ask(box, url)["pid"]
    box.http(f"{url}/sicken")

    until(lambda: box.http(url)[0] == 200)
    assert len({first, second, ask(box, url)["pid"]}) == 3


def test_on_emulated_gpus_the_driver_rung_stops_a_job_and_loses_nothing(box):
    box.sleeper("other", gpu=1, priority=9)
    pid = box.sleeper("train", gpu=1, offload="driver")

    box.sleeper("urgent", gpu=1, priority=5)
    assert (box.client.describe("train").state, is_stopped(pid)) == ("offloaded", True)
    box.client.cancel("urgent")

    assert box.reaches("train", "running").restarts == 0
    assert not is_stopped(pid)
