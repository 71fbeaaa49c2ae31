"""What the demo runs, and the day of traffic that it plays."""

import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tidelane.agent.discovery import find_devices
from tidelane.formats.traffic import Series
from tidelane.model.errors import TidelaneError
from tidelane.model.units import GIB

GPUS = 4
MIN_CARD_MIB = 10 * GIB
CONCURRENCY = 2
REQUEST_S = 0.1

AZURE_CREDIT = (
    "Monday 2024-05-13 (UTC) of Microsoft's Azure LLM inference trace 2024, "
    "code service (CC BY 4.0)"
)
_AZURE_REQUESTS_PER_HOUR = (
    65623, 66573, 65925, 56872, 48968, 40353, 32707, 31220, 28452, 28468, 29280, 43715,
    75558, 141963, 200966, 227624, 217037, 242526, 272130, 284085, 267866, 201648, 156399, 111334,
)  # fmt: skip
AZURE_DAY = Series(tuple(3600.0 * hour for hour in range(24)), _AZURE_REQUESTS_PER_HOUR)
_OTHER_MODELS = {
    "coder": (7, 8.0, range(3, 8)),
    "embed": (1, 2.0, range(1, 22)),
    "rank": (1, 2.0, range(9, 20)),
}
"""Made up: each one's size in eighths of a card, its requests a second, and its busy hours."""


def examples() -> Path:
    """Inside an installed package, or at the top of a checkout."""
    packaged = Path(__file__).parent / "examples"
    return packaged if packaged.is_dir() else Path(__file__).parents[3] / "examples"


class DemoHardware(NamedTuple):
    gpus: int = GPUS
    card_mib: int = 80 * GIB
    real: tuple[str, ...] = ()
    """The GPUs to play on, as CUDA names them; none if they are emulated."""
    pytorch: bool = False
    """Whether the programs are PyTorch's. The others need only NumPy."""

    @property
    def peak_requests_per_s(self) -> float:
        """Random arrivals at this rate now and then fill every replica of `chat`."""
        return 0.6 * min(self.gpus, GPUS - 1) * CONCURRENCY / REQUEST_S

    @property
    def words(self) -> str:
        return "real GPUs" if self.real else "emulated GPUs"


@cache
def demo_hardware() -> DemoHardware:
    """Real GPUs if there are idle ones and PyTorch can use them. Else four emulated H100s."""
    if not find_spec("torch"):
        return DemoHardware()
    try:
        devices = find_devices(None, without_gpus=False)
    except TidelaneError:
        return DemoHardware()
    idle = [
        (devices.visible_as(index), device.memory_mib)
        for index, (device, reading) in enumerate(
            zip(devices.hardware().devices, devices.read(), strict=True)
        )
        if reading.memory and not (reading.memory.held_mib or reading.fault)
        if device.memory_mib >= MIN_CARD_MIB and "MIG" not in device.model
    ][:GPUS]
    probe = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda')"]
    if not idle or subprocess.run(probe, capture_output=True, check=False).returncode:
        return DemoHardware()
    return DemoHardware(
        len(idle), min(mib for _, mib in idle), tuple(name for name, _ in idle), True
    )


class Callers(NamedTuple):
    """Those of one service."""

    service: str
    series: Series
    peak_per_s: float
    tokens: int = 20


class Scene(NamedTuple):
    specs: list[dict[str, Any]]
    callers: list[Callers]

    def of_type(self, type_: str) -> list[dict[str, Any]]:
        return [spec for spec in self.specs if spec["type"] == type_]


def demo_scene(workdir: Path, day: Series) -> Scene:
    """The trainers that leave room for a replica are paused. The last has to leave its GPU.

    On a single GPU one trainer does both: it fits beside one replica, and the peak needs two.
    """
    hardware = demo_hardware()
    gpus, card_mib = hardware.gpus, hardware.card_mib
    chat = service(hardware, "chat", card_mib // 2, f"1..{gpus}")
    services, callers = [chat], [Callers("chat", day, hardware.peak_requests_per_s)]
    eighths = {f"tune-{n}": 3 for n in range(1, gpus)} | {"pretrain": 7}
    if gpus == 1:
        halves = {"gpu": 0.5, "replicas": "1..2", "concurrency": CONCURRENCY // 2}
        chat |= halves | {"gpu_memory": f"{card_mib * 3 // 8}MiB"}
        eighths = {"pretrain": 3}
    if gpus == GPUS:
        chat["replicas"] = f"1..{gpus - 1}"
        for name, (size, peak_per_s, hours) in _OTHER_MODELS.items():
            services.append(service(hardware, name, card_mib * size // 8, "0..1"))
            busy = tuple(float(hour in hours) for hour in range(24))
            callers.append(Callers(name, Series(AZURE_DAY.times_s, busy), peak_per_s))
    trainers = [trainer(hardware, name, card_mib * size // 8) for name, size in eighths.items()]
    return Scene([{"workdir": str(workdir), **spec} for spec in services + trainers], callers)


def service(hardware: DemoHardware, name: str, mib: int, replicas: str) -> dict[str, Any]:
    return _workload(hardware, "service", name, mib, "serve.py") | {
        "replicas": replicas,
        "concurrency": CONCURRENCY,
        "health": "/health",
        "idle_timeout": "2s",
    }


def trainer(hardware: DemoHardware, name: str, mib: int, *flags: str) -> dict[str, Any]:
    checkpoint = f"--checkpoint={name}.{'pt' if hardware.pytorch else 'npz'}"
    spec = _workload(hardware, "job", name, mib, "train.py", checkpoint, *flags)
    # The trainer for PyTorch attaches by itself.
    return spec | {"offload": "none"} if hardware.pytorch else spec


def _workload(
    hardware: DemoHardware, type_: str, name: str, mib: int, program: str, *flags: str
) -> dict[str, Any]:
    path = examples() / f"{'torch_' if hardware.pytorch else ''}{program}"
    return {
        "type": type_,
        "name": name,
        "run": [sys.executable, str(path), *flags],
        "gpu": 1,
        "gpu_memory": f"{mib}MiB",
        "offload": "torch" if hardware.pytorch else "driver",
        "env": {"OPENBLAS_NUM_THREADS": "1"},
    }
