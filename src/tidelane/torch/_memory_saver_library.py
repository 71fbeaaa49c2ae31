"""Loading torch_memory_saver's library, so that its `cudaMalloc` is the one that PyTorch calls.

A library that is loaded globally before PyTorch wins the symbol, as it would in LD_PRELOAD. So this
module must not import PyTorch, nor that project's Python package, which does.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from typing import Any

_DEFAULTS = {
    "TMS_INIT_ENABLE": "1",  # In every thread, and not only inside a `region`.
    "TMS_INIT_ENABLE_CPU_BACKUP": "1",
    "TMS_RETAIN_CPU_BACKUP": "1",  # Pinning takes twenty times as long as the copy.
    "NCCL_GRAPH_REGISTER": "0",  # NCCL would keep hold of pages that an offload replaces.
}

library: Any = None
obstacle = "torch_memory_saver was not loaded before PyTorch. Keep Tidelane's entry in PYTHONPATH"
"""Why there is no library."""


def load(torch_folder: str) -> None:
    global library, obstacle
    if os.environ.get("TIDELANE_EMULATED"):
        return
    try:
        library, obstacle = _open(Path(torch_folder)), ""
    except (OSError, LookupError) as error:
        obstacle = f"torch_memory_saver cannot be used: {error}"


def _open(torch_folder: Path) -> Any:
    package = importlib.util.find_spec("torch_memory_saver")
    if not package or not package.origin:
        raise LookupError(
            'it is not installed. Run "pip install torch_memory_saver", or use "offload: torch"'
        )
    cuda = runpy.run_path(str(torch_folder / "version.py")).get("cuda")
    if not cuda:
        raise LookupError("this PyTorch was built without CUDA")
    for variable, value in _DEFAULTS.items():
        os.environ.setdefault(variable, value)
    major = cuda.partition(".")[0]
    runtime = f"libcudart.so.{major}"
    # The copy that PyTorch will load, if pip installed one. Loaded locally, it wins no symbol.
    copies = (path for entry in sys.path for path in Path(entry).glob(f"nvidia/*/lib/{runtime}"))
    ctypes.CDLL(str(next(copies, runtime)), ctypes.RTLD_LOCAL)
    name = f"torch_memory_saver_hook_mode_preload_cu{major}.abi3.so"
    opened = ctypes.CDLL(str(Path(package.origin).parents[1] / name), ctypes.RTLD_GLOBAL)
    if _address(ctypes.CDLL(None).cudaMalloc) != _address(opened.cudaMalloc):
        raise LookupError(
            "CUDA's runtime was loaded first. Import PyTorch before other GPU libraries"
        )
    opened.tms_pause.argtypes = opened.tms_resume.argtypes = [ctypes.c_char_p]
    opened.tms_get_cpu_backup_pointer.argtypes = [ctypes.c_void_p, ctypes.c_uint64]
    opened.tms_get_cpu_backup_pointer.restype = ctypes.c_void_p
    return opened


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value
