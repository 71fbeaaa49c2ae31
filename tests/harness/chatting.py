"""Calling `chat_replica.py` through a gateway."""

import http.client
import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RUN = [sys.executable, str(Path(__file__).with_name("chat_replica.py"))]
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def events(url, body=None, headers=None, timeout=30):
    data = json.dumps(body).encode() if body else None
    with _OPENER.open(urllib.request.Request(url, data, headers or {}), timeout=timeout) as answer:
        *lines, last = answer.read().removesuffix(b"\n\n").split(b"\n\n")
    if last != b"data: [DONE]":
        raise ConnectionError("the answer broke off")
    return [json.loads(line.removeprefix(b"data: ")) for line in lines]


def seen(url, body=None, headers=None, timeout=30):
    """What the replica that answered says of the request and of itself."""
    return events(url, body, headers, timeout)[0]["seen"]


def steady_traffic(url, per_second, seconds, timeout):
    """For each request, sent whatever became of the others: the process that answered, or None."""

    def ask():
        try:
            return seen(url, timeout=timeout)["pid"]
        except (OSError, http.client.HTTPException):
            return None

    began, asked = time.monotonic(), []
    with ThreadPoolExecutor(round(per_second * (timeout + 1))) as pool:
        for number in range(round(per_second * seconds)):
            time.sleep(max(began + number / per_second - time.monotonic(), 0))
            asked.append(pool.submit(ask))
    return [answer.result() for answer in asked]


def metric(cluster, name, service):
    text = cluster.http(f"{cluster.access['url']}/metrics")[1].decode()
    lines = (line for line in text.splitlines() if line.startswith(f"tidelane_{name}{{"))
    return sum(float(line.split()[-1]) for line in lines if f'{service}"' in line)
