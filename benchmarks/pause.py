"""From sending a request to its arrival at the replica, beside a direct call.

A job spins on the replica's emulated GPU. The replica notes the job's state as each request
arrives, and every request through the gateway must find it stopped.
"""

import http.client
import json
import signal
import tempfile
import time
from urllib.parse import urlsplit

from benchmarks.figures import heading, latencies
from harness.live import Live, until
from tidelane.agent.reflex import QUIET_S

REQUESTS = 500


def arrivals(url: str, token: str, job: int, expected: str) -> list[float]:
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    connection.connect()
    delays = []
    for _ in range(REQUESTS):
        time.sleep(QUIET_S * 1.5)  # So that the job runs again, and each request must stop it.
        sent = time.monotonic()
        connection.request("GET", f"{parts.path}/?look={job}", None, {"Authorization": token})
        answer = json.load(connection.getresponse())
        assert answer["states"] == [expected], answer
        delays.append(answer["arrived"] - sent)
    return delays


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        url = live.up("H100:1").serve(gpu=1, gpu_memory="40GiB")
        live.submit("spin", "echo $$; while :; do :; done", gpu=1, gpu_memory="30GiB")
        job, token = int(until(lambda: live.log("spin"))), f"Bearer {live.access['token']}"
        direct = f"http://127.0.0.1:{json.loads(live.http(url)[1])['port']}"

        heading("A request reaches its replica")
        latencies("direct call, the job left running", arrivals(direct, token, job, "R"))
        latencies("through the gateway, the job stopped", arrivals(url, token, job, "T"))
        live.signal("server", signal.SIGSTOP)
        latencies("the same with the server frozen", arrivals(url, token, job, "T"))


if __name__ == "__main__":
    main()
