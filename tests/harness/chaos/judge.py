"""What went wrong, going by what the jobs wrote and by the processes that are left."""

import time
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

import psutil

from harness.chaos.load import JOB, SERVICES
from harness.live import ECHO_SERVER
from tidelane.core.lifecycle.completion import MAX_BACKOFF_NS
from tidelane.model.errors import NotFound, Unavailable
from tidelane.model.units import SECOND


class Harm(StrEnum):
    JOB_LOST = "acknowledged jobs that were lost or never finished"
    LOG_DAMAGED = "jobs whose log lacks or repeats a line"
    TWICE_AT_ONCE = "jobs that ran twice at once"
    RAN_AGAIN = "jobs that ran again after they had finished"
    LEFT_STOPPED = "processes left stopped"
    LEFT_RUNNING = "processes left running"
    GPU_BOOKED = "GPUs left booked"
    SERVICE_DOWN = "services that did not recover"


class Finding(NamedTuple):
    harm: Harm
    detail: str


class Entry(NamedTuple):
    """A line of a job's journal."""

    time: str
    pid: str
    event: str
    detail: str
    """The line that was printed or, at a start, the shim's process id."""


def read_journal(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [Entry(*line.split(" ", 3)) for line in lines]


class Judge:
    """For when the faults and the load have ended. Each check waits for the cluster to pass it."""

    def __init__(self, cluster, load, killed_shims, patience_s):
        self._client, self._load, self._killed_shims = cluster.client(30), load, killed_shims
        self._patience_s, self._sound = patience_s, set()

    def findings(self):
        # A service whose replicas were killed again and again is rightly in its back-off.
        backoff_s = MAX_BACKOFF_NS / SECOND if self._patience_s else 0
        found = self._wait_out(self._unrecovered, backoff_s) + self._wait_out(self._stopped)
        found += self._wait_out(self._delete_services)
        found += self._wait_out(self._unfinished)
        found += self._wait_out(lambda: [*self._damaged_logs(), *self._left_over()])
        return found + list(self._repeated())

    def _wait_out(self, check, extra_s=0):
        deadline_s = time.monotonic() + self._patience_s + extra_s
        while True:
            try:
                found = list(check())
            except Unavailable as error:
                found = [Finding(Harm.SERVICE_DOWN, f"the server: {error}")]
            if not found or time.monotonic() > deadline_s:
                return found
            time.sleep(0.5)

    def _unrecovered(self):
        if (steady := self._client.describe("steady")).ready < 2:
            yield Finding(Harm.SERVICE_DOWN, f"steady is {steady.state}: {steady.reason}")

    def _stopped(self):
        for process in psutil.process_iter(["status", "cmdline"]):
            if process.info["status"] == psutil.STATUS_STOPPED:
                yield Finding(Harm.LEFT_STOPPED, f"{process.pid} {process.info['cmdline']}")

    def _delete_services(self):
        for service in SERVICES:
            with suppress(NotFound):
                self._client.delete("service", service["name"])
        return []

    def _unfinished(self):
        views = {view.id: view for view in self._client.workloads(finished=True)}
        for name, id_ in self._load.acknowledged.items():
            events = {entry.event for entry in read_journal(self._load.journals / name)}
            if not (view := views.get(id_)) or view.name != name:
                yield Finding(Harm.JOB_LOST, f"{name} ({id_}) is unknown to the server")
            elif view.state != "succeeded" or "finished" not in events:
                yield Finding(Harm.JOB_LOST, f"{name} ({id_}) is {view.state}: {view.reason}")

    def _damaged_logs(self):
        for name, id_ in self._load.acknowledged.items():
            if name in self._sound:
                continue
            journal, log = read_journal(self._load.journals / name), []
            with suppress(NotFound):
                log = b"".join(self._client.logs(id_)).decode().splitlines()
            printed = [entry for entry in journal if entry.event == "printed"]
            if wrong := [entry for entry in printed if log.count(entry.detail) != 1]:
                first = f"{wrong[0].detail} of {wrong[0].time}, {log.count(wrong[0].detail)} times"
                yield Finding(Harm.LOG_DAMAGED, f"{name} ({id_}): {len(wrong)} lines, as {first}")
            else:
                self._sound.add(name)

    def _left_over(self):
        for process in psutil.process_iter(["cmdline"]):
            if {JOB[-1], ECHO_SERVER} & set(process.info["cmdline"] or ()):
                yield Finding(Harm.LEFT_RUNNING, f"{process.pid} {process.info['cmdline'][3:]}")
        for node in self._client.nodes():
            for gpu in node.gpus:
                if gpu.booked_mib or gpu.workloads:
                    yield Finding(Harm.GPU_BOOKED, f"{node.name}:{gpu.index} by {gpu.workloads}")

    def _repeated(self):
        for path in self._load.journals.iterdir():
            start, finished = None, False
            for entry in read_journal(path):
                if entry.event == "overlapped":
                    yield Finding(Harm.TWICE_AT_ONCE, f"{path.name} at {entry.time}")
                elif entry.event == "finished":
                    finished = True
                elif entry.event == "started":
                    if finished and not self._was_interrupted(path.name, start):
                        yield Finding(Harm.RAN_AGAIN, f"{path.name} at {entry.time}")
                    start, finished = entry, False

    def _was_interrupted(self, name, start):
        """A job that is stopped, or loses its shim, between its last line and its exit reruns."""
        return int(start.detail) in self._killed_shims or any(
            event.event == "evicted" and event.time > float(start.time)
            for event in self._client.describe(name).events
        )
