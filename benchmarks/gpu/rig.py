"""A cluster on one GPU, and the few moves that every measurement makes on it."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from harness.live import Live, until
from tidelane.agent.devices import find_devices

PROGRAMS = [sys.executable, str(Path(__file__).with_name("programs.py"))]
REPEATABLE = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
PATIENCE_S = 600


class Rig(Live):
    """In a rehearsal the GPU is emulated, and sizes and counts are cut so that it is soon over."""

    def begin(self, rehearsal: bool) -> "Rig":
        self.rehearsal = rehearsal
        self.devices = find_devices("H100:1" if rehearsal else None, without_gpus=False)
        self.card = self.devices.hardware().devices[0]
        self.env["CUDA_VISIBLE_DEVICES"] = "" if rehearsal else self.devices.visible_as(0)
        self.env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        self.start("up", "up", "--port=0", *["--emulate-gpus=H100:1"] * rehearsal)
        until(self.client.nodes)
        return self

    def gib(self, real: float) -> float:
        return real / 1024 if self.rehearsal else real

    def count(self, real: int) -> int:
        return min(real, 3) if self.rehearsal else real

    def share(self, part: float) -> str:
        return f"{int(self.card.memory_mib * part)}MiB"

    def clear(self) -> None:
        for workload in self.client.workloads():
            self.client.cancel(workload.id)
        until(lambda: not self.client.workloads(), PATIENCE_S)

    def service(self, *options: str, **fields: object) -> str:
        spec = {"type": "service", "name": "model", "run": [*PROGRAMS, "serve", *options]}
        self.client.apply([{**spec, "gpu": 1, "health": "/health", "concurrency": 512, **fields}])
        url = until(lambda: self.client.describe("model").url)
        until(lambda: self.http(url)[0] == 200, PATIENCE_S)
        return url

    def trainer(self, *options: str, **fields: object) -> None:
        self.submit("train", [*PROGRAMS, "train", *options], gpu=1, env=REPEATABLE, **fields)
        self.steps_on(10)

    def outside(self, *arguments: str) -> subprocess.Popen[bytes]:
        """The same programs on the same GPU, unknown to Tidelane. The output goes to `outside`."""
        with (self.folder / "outside").open("w") as output:
            env = self.env | REPEATABLE
            return subprocess.Popen(
                [*PROGRAMS, *arguments], env=env, stdout=output, cwd=self.folder
            )

    def run_outside(self, *arguments: str) -> str:
        assert self.outside(*arguments).wait() == 0
        return (self.folder / "outside").read_text()

    def steps(self, log: os.PathLike[str] | None = None) -> list[float]:
        """When each step ended. It reads the node's own log, which is never behind."""
        logs = [log] if log else self.home.glob(f"agents/*/tasks/{self._job()}-*/log")
        text = "".join(Path(each).read_text() for each in logs)
        return [float(at) for at in re.findall(r"^step \d+ (\S+)\n", text, re.MULTILINE)]

    def steps_on(self, count: int) -> list[float]:
        since = time.monotonic()
        until(lambda: sum(at > since for at in self.steps()) >= count, PATIENCE_S)
        return [at for at in self.steps() if at > since]

    def ask(self, url: str) -> dict[str, float]:
        """The replica's times and `returned`, counted from the sending."""
        sent = time.monotonic()
        status, body = self.http(url)
        assert status == 200, body
        answer = json.loads(body) | {"returned": time.monotonic()}
        moments = ("arrived", "answered", "quiet", "returned")
        return answer | {name: answer[name] - sent for name in moments if name in answer}

    def push_aside(self, **fields: object) -> None:
        self.submit("urgent", ["sleep", "600"], gpu=1, priority=9, **fields)

    def is_offloaded(self, name: str) -> bool:
        return [a.stage for a in self.client.describe(name).allocations] == ["offloaded"]

    def _job(self) -> str:
        return self.client.describe("train").id
