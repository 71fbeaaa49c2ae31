"""Runs inside vLLM and SGLang, which find it by its entry points, and sets their memory limit.

It is copied into a replica's folder and runs in the user's Python, so it needs only the standard
library. It appends what it learns to the file `report`, and `host.py` answers in the file `grant`.
"""

from __future__ import annotations

import functools
import importlib
import json
import math
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

REPORT_FILE, GRANT_FILE = "report", "grant"
POLL_S = 0.02
CONTEXT_MIB = 1024
"""Neither server counts its CUDA context against its limit, nor NCCL's buffers."""
NCCL_MIB = 1024
MAX_SGLANG_RESERVE_MIB = 10 * 1024
"""What SGLang itself leaves for activations and CUDA graphs on a large card."""

_FOLDER = Path(__file__).parent


class Grant(NamedTuple):
    """Amounts are for each GPU."""

    granted_mib: int
    card_mib: int
    free_mib: int
    gpus: int

    @property
    def budget_mib(self) -> int:
        overhead_mib = CONTEXT_MIB + (NCCL_MIB if self.gpus > 1 else 0)
        return max(self.granted_mib - overhead_mib, self.granted_mib // 2)


def register_vllm() -> None:
    arguments = importlib.import_module("vllm.engine.arg_utils").EngineArgs
    _before(arguments, "create_engine_config", _limit_vllm)
    # vLLM fails with a plugin that does, and a release without this class can still serve.
    with suppress(ImportError, AttributeError):
        worker = importlib.import_module("vllm.v1.worker.worker_base").WorkerWrapperBase
        _before(worker, "initialize_from_config", _weigh_vllm)


def register_sglang() -> None:
    arguments = importlib.import_module("sglang.srt.server_args").ServerArgs
    _before(arguments, "resolve_once", _limit_sglang)


def _limit_vllm(arguments: Any) -> None:
    """vLLM's fraction is of the whole card."""
    grant = _ask_for_grant(arguments, "enable_sleep_mode")
    _lower(arguments, "gpu_memory_utilization", grant.budget_mib / grant.card_mib, grant)


def _weigh_vllm(worker: Any) -> None:
    """Runs in each worker, when the weights are loaded and the KV cache is not yet allocated."""
    weight_bytes = getattr(getattr(worker, "model_runner", None), "model_memory_usage", 0)
    weights_mib = math.ceil(weight_bytes / 2**20)
    _report(weights_mib=weights_mib)
    # With this flag vLLM ignores its fraction.
    cache_mib = (getattr(worker.vllm_config.cache_config, "kv_cache_memory_bytes", 0) or 0) >> 20
    if cache_mib and weights_mib + cache_mib > (grant := _await_grant()).budget_mib:
        refusal = (
            f"--kv-cache-memory-bytes asks for {cache_mib}MiB, and its grant of "
            f"{grant.granted_mib}MiB leaves {max(grant.budget_mib - weights_mib, 0)}MiB beside "
            "the weights. Lower the flag, or raise gpu_memory."
        )
        _report(refusal=refusal)
        raise ValueError(f"tidelane: {refusal}")


def _limit_sglang(arguments: Any) -> None:
    """SGLang's fraction is of what is free, and covers only the weights and the KV cache."""
    if getattr(arguments, "_resolution_finished", False):
        return
    grant = _ask_for_grant(arguments, "enable_memory_saver", "enable_weights_cpu_backup")
    static_mib = grant.budget_mib - min(grant.budget_mib // 4, MAX_SGLANG_RESERVE_MIB)
    free_mib = max(grant.free_mib, grant.granted_mib)
    _lower(arguments, "mem_fraction_static", static_mib / free_mib, grant)


def _lower(arguments: Any, field: str, fraction: float, grant: Grant) -> None:
    limit, asked = math.floor(fraction * 10_000) / 10_000, getattr(arguments, field)
    if asked is None or asked > limit:
        setattr(arguments, field, limit)
        change = f"set to {limit}" if asked is None else f"lowered from {asked} to {limit}"
        message = f"{_flag(field)} is {change}, to fit its grant of {grant.granted_mib}MiB"
        print(f"tidelane: {message}", file=sys.stderr, flush=True)


def _ask_for_grant(arguments: Any, *needed_to_sleep: str) -> Grant:
    _report(missing_flags=[_flag(f) for f in needed_to_sleep if not getattr(arguments, f, 0)])
    return _await_grant()


def _await_grant() -> Grant:
    """It comes once the other work on its GPUs holds still."""
    while not (_FOLDER / GRANT_FILE).exists():
        time.sleep(POLL_S)
    return Grant(*json.loads((_FOLDER / GRANT_FILE).read_text()))


def _report(**facts: object) -> None:
    # Without O_CREAT, which Linux may refuse on a file of another user's.
    with open(os.open(_FOLDER / REPORT_FILE, os.O_WRONLY | os.O_APPEND), "w") as file:
        file.write(json.dumps(facts) + "\n")


def _before(owner: type, method: str, hook: Any) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
        hook(self)
        return original(self, *args, **kwargs)

    setattr(owner, method, hooked)


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
