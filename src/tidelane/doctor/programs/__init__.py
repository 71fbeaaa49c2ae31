"""The PyTorch programs that the checks run. They know nothing of Tidelane.

Each is told its device, so none can fall back to the CPU by itself. Their times are
`time.monotonic()`, which all processes of a machine share.
"""

import os
import subprocess
import sys
from pathlib import Path

from tidelane.doctor.check import Context
from tidelane.model.errors import TidelaneError

ENV = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS gives the same bits each time only with this.
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def command(context: Context, module: str, *arguments: str) -> list[str]:
    script = Path(__file__).with_name(f"{module}.py")
    return [sys.executable, str(script), "cuda" if context.card else "cpu", *arguments]


def run(context: Context, module: str, *arguments: str) -> str:
    """Run one to its end outside any cluster, and return its output."""
    done = subprocess.run(
        command(context, module, *arguments),
        env=os.environ | ENV,
        cwd=context.folder,
        capture_output=True,
        text=True,
        check=False,
    )
    print(done.stderr, end="", file=sys.stderr)
    if done.returncode:
        raise TidelaneError(f"{module}.py ended with code {done.returncode}: {cause(done.stderr)}")
    return done.stdout


def cause(output: str) -> str:
    """The line of a program's output that best tells why it failed."""
    lines = output.strip().splitlines() or ["it printed nothing"]
    errors = [line for line in lines if "Error: " in line or line.startswith("tidelane: ")]
    return (errors or lines)[-1].strip()
