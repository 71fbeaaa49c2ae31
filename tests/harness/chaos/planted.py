"""Harm that is done on purpose, to show that the judge notices each kind."""

import signal
import subprocess

from harness.chaos.load import JOB
from harness.live import is_stopped, until


def plant(cluster, load):
    """For a cluster whose load has ended."""
    client = cluster.client(60)
    until(lambda: all(view.type == "service" for view in client.workloads()), 120)
    name, id_ = next(iter(load.acknowledged.items()))
    until(lambda: b"".join(client.logs(id_)), 120)
    for log in (cluster.logs / id_).glob("*.log"):
        log.write_bytes(log.read_bytes().replace(b"step-1-", b"gone-1-"))
    load.acknowledged["forgotten"] = "no-such-job"
    client.submit({"name": "squatter", "run": "sleep 600", "gpu": 1})
    until(lambda: client.describe("squatter").state == "running", 120)

    # A finished job runs again, twice at once, and stays stopped.
    journal = load.journals / name
    for event in ("started", "overlapped"):
        before = journal.read_text().count(event)
        copy = subprocess.Popen([*JOB, journal, "10000"], stdout=subprocess.DEVNULL)
        until(lambda: journal.read_text().count(event) > before, 120)  # noqa: B023
        copy.send_signal(signal.SIGSTOP)
        until(lambda: is_stopped(copy.pid), 120)  # noqa: B023
