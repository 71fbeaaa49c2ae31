"""Two sites of real agents, a service under load on both, and training on the spare GPU."""

import threading
import time
from contextlib import suppress

import psutil

from harness.live import until

CALLERS = 2


class TwoSites:
    """East has one GPU and takes the traffic. West has a warm replica and a job."""

    killed, survivor = "east", "west"

    def __init__(self, live):
        self.live = live
        self.answers, self.failures, self.killed_at = [], 0, None
        """When each request that succeeded was sent, and when it was answered."""
        self._done = threading.Event()

    def __enter__(self):
        live = self.live
        live.start("gateway", "gateway", "--port=0", wait=False)
        self._join("east", gpus=1)
        fields = {"gpu": 1, "replicas": 2, "concurrency": CALLERS, "drain_timeout": "5s"}
        self._url = live.serve("chat", **fields)
        self._join("west", gpus=2)
        until(lambda: live.client.describe("chat").ready == 2)
        live.sleeper("train", gpu=1)
        self._callers = [threading.Thread(target=self._call) for _ in range(CALLERS)]
        for caller in self._callers:
            caller.start()
        until(lambda: self.answers)
        return self

    def __exit__(self, *_):
        self._done.set()
        for caller in self._callers:
            caller.join()

    def kill_the_busy_one(self):
        """The agent, its shims and its replica, as if the power had gone."""
        agent = psutil.Process(self.live.processes["east"].pid)
        family = agent.children(recursive=True)
        self.live.kill("east")
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.killed_at = time.monotonic()

    def answers_since_the_kill(self):
        return sum(sent > self.killed_at for sent, _ in self.answers)

    def _join(self, site, gpus):
        flags = (f"--name={site}", f"--label=site={site}", f"--emulate-gpus=H100:{gpus}")
        self.live.start(site, "agent", *flags)

    def _call(self):
        token = self.live.access["token"]
        while not self._done.wait(0.02):
            sent = time.monotonic()
            if self.live.http(f"{self._url}/?sleep=0.02", token=token)[0] == 200:
                self.answers.append((sent, time.monotonic()))
            else:
                self.failures += 1
