"""Two servers on one PostgreSQL, an agent and a gateway, and load to keep on them."""

import threading
import time
from contextlib import suppress

from sqlalchemy import make_url

import tidelane
from harness.live import Live, until
from tidelane.host.listening import free_port
from tidelane.model.errors import Unavailable
from tidelane.store.database import connect
from tidelane.store.leadership import read_seat


class Redundant(Live):
    """The agent and the gateway are told of the first server only, and must learn of the other."""

    def __init__(self, folder, database):
        super().__init__(folder)
        self.database = database
        self.urls = {}
        self.env["TIDELANE_LOGS"] = str(self.folder / "logs")

    def up(self, gpus="H100:8", database_ports=None):
        for name, home in (("one", self.home), ("two", self.folder / "two")):
            self.urls[name] = f"http://127.0.0.1:{(port := free_port())}"
            database = make_url(self.database).set(port=(database_ports or {}).get(name))
            env = {"TIDELANE_HOME": str(home), "TIDELANE_DATABASE": str(database)}
            self.start(name, "server", f"--port={port}", env=env)
        self.start("a", "agent", "--name=a", f"--emulate-gpus={gpus}")
        self.start("gateway", "gateway", "--port=0")
        return self

    @property
    def client(self):
        return tidelane.Client(",".join(self.urls.values()), self.access["token"])

    def client_of(self, server):
        return tidelane.Client(self.urls[server], self.access["token"])

    @property
    def leader(self):
        database = connect(self.database)
        url = read_seat(database).url
        database.dispose()
        return next((name for name in self.urls if self.urls[name] == url), None)

    @property
    def standby(self):
        return next(name for name in self.urls if name != self.leader)

    def is_standing_by(self, server):
        with suppress(OSError):
            return b"standby" in self.http(f"{self.urls[server]}/healthz")[1]

    def runs_a_job(self, client=None):
        """Submit a job, and return the time at which it ran."""
        client, stamp = client or self.client, self.folder / f"stamp-{time.time_ns()}"

        def submitted():
            with suppress(Unavailable):
                job = {"name": "probe", "run": ["touch", str(stamp)], "priority": 1}
                return client.submit(job, idempotency_key=stamp.name)

        until(submitted, within=60)
        until(stamp.exists, within=60)
        return stamp.stat().st_mtime

    def kill_the_leader(self):
        """Returns the seconds until a job that is submitted after the kill has run."""
        victim, killed_s = self.leader, time.time()
        self.kill(victim)
        took_s = self.runs_a_job() - killed_s
        self.start(victim)
        return took_s


class Load:
    """Jobs that each note their run in a file, and requests to a service, until it is left."""

    def __init__(self, cluster, service_url=None, jobs_per_s=5, requests_per_s=20):
        self._cluster, self._url = cluster, service_url
        self.acknowledged, self.statuses = [], []
        self._done = threading.Event()
        self._client = cluster.client
        self._threads = [threading.Thread(target=self._repeat, args=(self._submit, jobs_per_s))]
        if service_url:
            ask = threading.Thread(target=self._repeat, args=(self._ask, requests_per_s))
            self._threads.append(ask)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        until(lambda: self.acknowledged)
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def tally(self):
        """Once every job has ended: those lost, those that ran twice, and failed requests."""
        client = self._cluster.client
        until(lambda: all(w.type == "service" for w in client.workloads()), within=120)
        runs = (self._cluster.folder / "runs").read_text().split()
        succeeded = {w.id for w in client.workloads(finished=True) if w.state == "succeeded"}
        return {
            "lost": len(set(self.acknowledged) - (set(runs) & succeeded)),
            "twice": len(runs) - len(set(runs)),
            "failed requests": sum(status != 200 for status in self.statuses),
        }

    def _repeat(self, act, per_s):
        for _ in range(3600 * per_s):
            if self._done.wait(1 / per_s):
                return
            act()

    def _submit(self):
        job = {"name": "load", "run": "echo $TIDELANE_JOB >> runs; sleep 0.2", "gpu": 1}
        with suppress(Unavailable):
            view = self._client.submit({**job, "workdir": str(self._cluster.folder)})
            self.acknowledged.append(view.id)

    def _ask(self):
        try:
            self.statuses.append(self._cluster.http(self._url, b"hello")[0])
        except OSError as error:
            self.statuses.append(error)


NO_HARM = {"lost": 0, "twice": 0, "failed requests": 0}
