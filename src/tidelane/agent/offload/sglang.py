"""SGLang's routes. It ignores an order to release what is released, or to resume what is not."""

from math import ceil

from msgspec import Struct, field

from tidelane.agent.offload.routes import Readiness, Routes
from tidelane.agent.plugin.host import Report
from tidelane.model.servers import SLEEP_FLAGS
from tidelane.model.units import GIB


class _MemoryUsage(Struct):
    weight: float = 0
    """In GiB, on one GPU."""


class _SchedulerState(Struct):
    memory_usage: _MemoryUsage = field(default_factory=_MemoryUsage)


class _ServerInfo(Struct):
    enable_memory_saver: bool
    enable_weights_cpu_backup: bool = False
    internal_states: list[_SchedulerState] = []


class Sglang(Routes):
    name = "SGLang"
    public = frozenset(
        {"", "v1", "v2", "api", "generate", "vertex_generate", "invocations", "encode", "classify"}
        | {"tokenize", "detokenize", "parse_function_call", "separate_reasoning"}
        | {"open_session", "close_session", "model_info", "get_model_info"}
        | {"health", "health_generate", "ready", "ping", "metrics", "docs", "openapi.json"}
    )

    async def readiness(self, report: Report) -> Readiness:
        info = await self._get("/server_info", _ServerInfo)
        enabled = (info.enable_memory_saver, info.enable_weights_cpu_backup)
        missing = [flag for flag, on in zip(SLEEP_FLAGS["sglang"], enabled, strict=True) if not on]
        weights_gib = max((state.memory_usage.weight for state in info.internal_states), default=0)
        return Readiness(missing, ceil(weights_gib * GIB))

    async def sleep(self) -> None:
        await self._ask("POST", "/release_memory_occupation", {})

    async def wake(self) -> None:
        await self._ask("POST", "/resume_memory_occupation", {})
