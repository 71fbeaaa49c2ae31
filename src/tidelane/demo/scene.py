"""What the demo runs, and the day of traffic that it plays."""

import sys
from pathlib import Path
from typing import Any

from tidelane.formats.traffic import Series

GPUS = 4
CONCURRENCY = 2
REQUEST_S = 0.1
PEAK_REQUESTS_PER_S = 0.6 * GPUS * CONCURRENCY / REQUEST_S
"""Random arrivals at this rate now and then fill every replica."""

AZURE_CREDIT = (
    "Monday 2024-05-13 (UTC) of Microsoft's Azure LLM inference trace 2024, "
    "code service (CC BY 4.0)"
)
_AZURE_REQUESTS_PER_HOUR = (
    65623, 66573, 65925, 56872, 48968, 40353, 32707, 31220, 28452, 28468, 29280, 43715,
    75558, 141963, 200966, 227624, 217037, 242526, 272130, 284085, 267866, 201648, 156399, 111334,
)  # fmt: skip
AZURE_DAY = Series(tuple(3600.0 * hour for hour in range(24)), _AZURE_REQUESTS_PER_HOUR)


def examples() -> Path:
    """Inside an installed package, or at the top of a checkout."""
    packaged = Path(__file__).parent / "examples"
    return packaged if packaged.is_dir() else Path(__file__).parents[3] / "examples"


def specs(workdir: Path) -> list[dict[str, Any]]:
    """Three trainers leave room for a replica, and are paused. The fourth must be evicted."""
    shared = {"workdir": str(workdir), "gpu": 1, "env": {"OPENBLAS_NUM_THREADS": "1"}}
    service: dict[str, Any] = {
        "type": "service",
        "name": "chat",
        "run": [sys.executable, str(examples() / "serve.py")],
        "gpu_memory": "40GiB",
        "replicas": f"1..{GPUS}",
        "concurrency": CONCURRENCY,
        "health": "/health",
        "idle_timeout": "2s",
    }
    trainers: list[dict[str, Any]] = [
        {
            "type": "job",
            "name": name,
            "run": [sys.executable, str(examples() / "train.py"), f"--checkpoint={name}.npz"],
            "gpu_memory": memory,
        }
        for name, memory in [
            *((f"tune-{n}", "30GiB") for n in range(1, GPUS)),
            ("pretrain", "70GiB"),
        ]
    ]
    return [shared | spec for spec in (service, *trainers)]
