import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from harness.chatting import RUN, metric, seen, steady_traffic
from harness.live import until


def serve(box, name, replicas=1, **fields):
    ready = replicas if isinstance(replicas, int) else 1
    return box.serve(name, ready, run=RUN, auth=False, replicas=replicas, **fields)


def pids_under_load(url):
    with ThreadPoolExecutor(3) as pool:
        return set(pool.map(lambda _: seen(f"{url}/?first=0.2")["pid"], range(3)))


def test_the_first_token_is_timed_to_the_body_and_not_to_the_head(box):
    url = box.serve("timed", run=RUN)

    box.http(f"{url}/?first=0.5&gap=0.1")

    until(lambda: metric(box, "gateway_inter_token_latency_seconds_count", "timed"), within=10)
    assert metric(box, "gateway_time_to_first_token_seconds_count", "timed") == 1
    assert metric(box, "gateway_time_to_first_token_seconds_sum", "timed") >= 0.5


def test_requests_are_spread_until_a_job_shares_the_gpus(box):
    url = serve(box, "spread", replicas=2, gpu=1, gpu_memory="45GiB")
    until(lambda: len(pids_under_load(url)) == 2, within=10)

    box.sleeper("train", gpu=2, gpu_memory="30GiB")

    until(lambda: len(pids_under_load(url)) == 1)


def test_a_frozen_replica_gets_no_more_requests_within_seconds(box):
    url = serve(box, "frozen", replicas=3, concurrency=64)
    frozen = steady_traffic(url, per_second=20, seconds=1, timeout=30)[-1]

    os.kill(frozen, signal.SIGSTOP)
    try:
        answers = steady_traffic(url, per_second=20, seconds=6, timeout=3)
    finally:
        with suppress(ProcessLookupError):
            os.kill(frozen, signal.SIGKILL)

    assert answers[-40:].count(None) <= 1  # A trial request may be among them.


def test_a_replica_that_fails_fast_does_not_attract_the_traffic(box):
    url = serve(box, "failing", replicas=2)
    until(lambda: len(pids_under_load(url)) == 2, within=10)

    seen(f"{url}/break")
    statuses = [box.http(url)[0] for _ in range(60)]

    assert statuses.count(500) <= 8


def test_a_service_grows_when_fewer_requests_than_its_concurrency_miss_its_ttft(box):
    url = serve(box, "slow", replicas="1..2", concurrency=64, ttft="0.25s")

    def grown():
        list(pool.map(lambda _: seen(f"{url}/?each=0.1"), range(6)))
        return box.client.describe("slow").ready == 2

    with ThreadPoolExecutor(6) as pool:
        until(grown)


def test_a_waiting_request_is_refused_at_once_when_its_service_is_deleted(box):
    url = box.serve("never", ready=0, run="sleep 600", queue_timeout="10m")

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(box.http, url)
        until(lambda: metric(box, "gateway_requests_total", "never"))
        box.client.cancel("never")

        assert waiting.result(20)[0] == 404
