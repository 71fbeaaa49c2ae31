"""A private cluster on one GPU, and the few moves that every check makes on it."""

import http.client
import json
import select
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import psutil

from tidelane.agent.discovery import find_devices
from tidelane.client.api import Client
from tidelane.demo.cluster import end_all, private_cluster
from tidelane.doctor import programs
from tidelane.doctor.check import Context
from tidelane.host.home import Access
from tidelane.model.errors import TidelaneError
from tidelane.model.states import Stage, WorkloadState
from tidelane.model.units import GIB
from tidelane.model.views import WorkloadDetail

T = TypeVar("T")

TRAINER, SERVICE, URGENT = "train", "model", "urgent"
FULL_CARD_MIB = 76 * GIB
FULL_HOST_MIB = 96 * GIB
"""With less GPU memory or free host memory than these, all sizes shrink in proportion."""
MAX_REHEARSAL_ROUNDS = 2
POLL_S, INSPECT_EVERY_S = 0.005, 0.5
SLOW_ANSWER_S = 5


class Answer(NamedTuple):
    """Seconds from the sending of a request, but for `worked_s`."""

    arrived: float
    began: float
    """When the work that it timed began."""
    returned: float
    worked_s: float


@contextmanager
def start(context: Context) -> Iterator["Rig"]:
    with private_cluster(context.folder, None if context.card else "H100:1", sys.stderr) as access:
        rig = Rig(context, access)
        try:
            yield rig
        finally:
            rig.print_history()


class Rig:
    """No wait here has a limit of its own: the check's time-out ends it."""

    def __init__(self, context: Context, access: Access) -> None:
        self._context, self._token = context, access.token
        self.client = Client(access.url, access.token)
        self.card_mib = self.until(self.client.nodes)[0].gpus[0].memory_mib
        self._devices = find_devices(None, without_gpus=not context.card)
        host_mib = psutil.virtual_memory().available >> 20
        self._scale = min(1, self.card_mib / FULL_CARD_MIB, host_mib / FULL_HOST_MIB)

    def gib(self, full: float) -> float:
        return round(full * self._scale, 1) if self._context.card else full / 1024

    def rounds(self, full: int) -> int:
        return full if self._context.card else min(full, MAX_REHEARSAL_ROUNDS)

    def batch_size(self, full: int) -> int:
        return max(int(full * min(1, self.card_mib / FULL_CARD_MIB) ** 1.5), 1)

    def share(self, part: float, least_gib: float = 0) -> str:
        return f"{int(max(self.card_mib * part, least_gib * GIB))}MiB"

    def used_mib(self) -> int | None:
        memory = self._devices.memory(0)
        return memory.used_mib if memory else None

    def until(self, condition: Callable[[], T | None]) -> T:
        """The first true value of `condition`. It gives up at once if a workload has failed."""
        inspected_s = time.monotonic()
        while not (value := condition()):
            if time.monotonic() > inspected_s + INSPECT_EVERY_S:
                self._raise_failures()
                inspected_s = time.monotonic()
            time.sleep(POLL_S if self._context.card else 10 * POLL_S)
        return value

    def serve(self, *options: str, **fields: object) -> str:
        """Apply the model server, and return its URL once the gateway has the route."""
        run = programs.command(self._context, "transformer", "serve", *options)
        spec = {"type": "service", "health": "/health", "concurrency": 512, **fields}
        self.client.apply([self._spec(SERVICE, run, spec)])
        url = self.until(lambda: self.client.describe(SERVICE).url)
        self.until(lambda: self._get(url, token="")[0] != http.client.NOT_FOUND)
        return url

    def await_replicas(self, count: int) -> None:
        self.until(lambda: self.client.describe(SERVICE).ready == count)

    def ask(self, url: str) -> Answer:
        sent = time.monotonic()
        status, body = self._get(url, self._token)
        returned = time.monotonic()
        if status != http.client.OK:
            self._raise_failures()
            raise TidelaneError(f"A request got {status}: {body.decode(errors='replace')}")
        times = json.loads(body)
        return Answer(
            times["arrived"] - sent, times["began"] - sent, returned - sent, times["worked_s"]
        )

    def train(self, module: str, *arguments: str, **fields: object) -> None:
        """Start the trainer, and wait until its steps are steady."""
        run = programs.command(self._context, module, *arguments)
        self.client.submit(self._spec(TRAINER, run, fields))
        self.await_steps(10)

    def steps(self) -> list[float]:
        """When each step ended."""
        file = self._context.folder / "steps"
        return [float(at) for at in file.read_text().split("\n")[:-1]] if file.exists() else []

    def await_steps(self, count: int) -> list[float]:
        done = len(self.steps())
        self.until(lambda: len(self.steps()) >= done + count)
        return self.steps()[done:]

    def trainer(self) -> WorkloadDetail:
        return self.client.describe(TRAINER)

    def is_offloaded(self, name: str) -> bool:
        return [each.stage for each in self.client.describe(name).allocations] == [Stage.OFFLOADED]

    def eviction(self) -> str:
        """Why the trainer was evicted, if it was."""
        reasons = [event.reason for event in self.trainer().events if event.event == "evicted"]
        said = [line for line in self.log(TRAINER).splitlines() if line.startswith("tidelane: ")]
        return ". ".join(reasons[:1] + said[-1:]) if reasons else ""

    def require_no_eviction(self) -> None:
        if reason := self.eviction():
            raise TidelaneError(f"The trainer was evicted: {reason}")

    def preempt(self) -> bool:
        """Submit an urgent job that needs the GPU. Returns whether the trainer offloaded for it."""
        fields = {"priority": 9, "gpu_memory": "1GiB"}
        self.client.submit(self._spec(URGENT, ["sleep", "600"], fields))

        def gone() -> WorkloadDetail | None:
            job = self.trainer()
            left = job.state in (WorkloadState.OFFLOADED, WorkloadState.PENDING)
            return (
                job if left and all(a.stage == Stage.OFFLOADED for a in job.allocations) else None
            )

        return bool(self.until(gone).allocations)

    def offload(self) -> None:
        if not self.preempt():
            raise TidelaneError(f"The trainer was evicted, not offloaded: {self.eviction()}")

    def restore(self) -> float:
        """End the urgent job. Returns the seconds until the trainer's next step."""
        self.until(lambda: self.client.describe(URGENT).state is WorkloadState.RUNNING)
        sent = time.monotonic()
        self.client.cancel(URGENT)
        self.until(lambda: self.steps()[-1] > sent)
        first = next(at for at in self.steps() if at > sent)
        self.await_steps(3)
        return first - sent

    def finish(self) -> str:
        """Let the trainer verify its state and end. Returns its log."""
        (self._context.folder / "finish").touch()
        self.until(lambda: self.trainer().state is WorkloadState.SUCCEEDED)
        (self._context.folder / "finish").unlink()
        self.require_no_eviction()
        return self.log(TRAINER)

    def log(self, name: str) -> str:
        return b"".join(self.client.logs(name)).decode(errors="replace")

    def clear(self) -> None:
        end_all(self.client)

    def print_history(self) -> None:
        """For the record, where whoever looks into a failure will need it."""
        for workload in self.client.workloads(finished=True):
            if workload.name != URGENT:
                print(f"-- {workload.name} is {workload.state} {workload.reason}")
                for event in self.client.describe(workload.id).events:
                    print(f"{event.time:.3f} {event.event} {event.took_seconds:.3f} {event.reason}")
                print(self.log(workload.id), end="")

    def _spec(self, name: str, run: list[str], fields: Mapping[str, Any]) -> dict[str, Any]:
        place = {"name": name, "run": run, "workdir": str(self._context.folder), "gpu": 1}
        return {**place, "grace": "5s", **fields, "env": programs.ENV | fields.get("env", {})}

    def _raise_failures(self) -> None:
        for workload in self.client.workloads(finished=True):
            # A service whose replica fails only tries again, so its state would not tell.
            events = self.client.describe(workload.id).events if workload.name != URGENT else ()
            failures = [event.reason for event in events if event.event == "failed"]
            if failures or workload.state is WorkloadState.FAILED:
                reason = failures[0] if failures else workload.reason
                cause = programs.cause(self.log(workload.id))
                raise TidelaneError(f'"{workload.name}" failed ({reason}): {cause}')

    def _get(self, url: str, token: str) -> tuple[int, bytes]:
        parts = urlsplit(url)
        with closing(http.client.HTTPConnection(parts.netloc)) as connection:
            connection.request("GET", parts.path, headers={"Authorization": f"Bearer {token}"})
            while not select.select([connection.sock], [], [], SLOW_ANSWER_S)[0]:
                self._raise_failures()
            response = connection.getresponse()
            return response.status, response.read()
