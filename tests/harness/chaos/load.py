"""Users who keep a cluster busy: more jobs than it has GPUs, and requests that take GPUs back."""

import itertools
import random
import sys
import threading
import urllib.request
from collections import Counter
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from harness.live import ECHO_SERVER
from tidelane.model.errors import Unavailable

JOB = [sys.executable, "-I", "-S", str(Path(__file__).with_name("job.py"))]
MAX_UNFINISHED = 10
_SERVICE = {"type": "service", "run": [sys.executable, "-I", "-S", ECHO_SERVER], "auth": False}
SERVICES = [
    # It shares its GPUs, so each request pauses the jobs beside it.
    {**_SERVICE, "name": "steady", "gpu": 1, "gpu_memory": "20GiB", "replicas": 2},
    # It needs a whole GPU, so each burst of requests offloads or evicts a job.
    {**_SERVICE, "name": "bursty", "gpu": 1, "replicas": "0..1", "idle_timeout": "2s"},
]


class Load:
    def __init__(self, cluster, seed):
        self._cluster, self._draw, self._done = cluster, random.Random(seed), threading.Event()
        self.journals = cluster.folder / "jobs"
        self.journals.mkdir()
        self.acknowledged, self.requests = {}, Counter()
        """The id of each job by its name, and the requests by whether they were answered."""
        self._threads = [
            threading.Thread(target=self._submit, daemon=True),
            threading.Thread(target=self._ask, args=("steady", 0.5), daemon=True),
            threading.Thread(target=self._ask, args=("bursty", 8), daemon=True),
        ]

    def __enter__(self):
        self._cluster.client(60).apply(SERVICES)
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _job(self, name):
        draw = self._draw
        traits = [t for t in ("offloads", "daemonizes", "reopens") if draw.random() < 0.5]
        return {
            "name": name,
            "run": [*JOB, str(self.journals / name), str(draw.randint(3, 40)), *traits],
            "gpu": 1,
            "offload": "torch" if "offloads" in traits else "none",
            "priority": draw.choice((0, 0, 1, 2)),
            "grace": "2s",
            "retries": 1000,
            **draw.choice(({}, {"gpu_memory": "50GiB"})),
        }

    def _submit(self):
        """A submission without an answer is repeated with its key, so it must still run once."""
        client, jobs = self._cluster.client(), (self._job(f"job{n}") for n in itertools.count())
        job = next(jobs)
        while not self._done.wait(0.5):
            with suppress(Unavailable):
                for _ in range(MAX_UNFINISHED + len(SERVICES) - len(client.workloads())):
                    view = client.submit(job, idempotency_key=job["name"])
                    self.acknowledged[job["name"]] = view.id
                    job = next(jobs)

    def _ask(self, service, every_s):
        client, url = self._cluster.client(), None
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while not self._done.wait(every_s if url else 0.5):
            try:
                if url := url or client.describe(service).url:
                    opener.open(f"{url}?sleep=0.05", timeout=5).close()
                    self.requests["answered"] += 1
            except (OSError, HTTPException, Unavailable):
                self.requests["failed"] += 1
