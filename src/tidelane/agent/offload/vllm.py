"""vLLM's routes."""

from typing import Any

from msgspec import Struct

from tidelane.agent.offload import Failed
from tidelane.agent.offload.routes import Readiness, Routes
from tidelane.agent.plugin.host import Report
from tidelane.model.servers import SLEEP_FLAGS

ENV = {"VLLM_SERVER_DEV_MODE": "1"}
"""vLLM has the routes only in this mode, along with others that can run any code."""


class _Sleeping(Struct):
    is_sleeping: bool


class _ServerInfo(Struct):
    vllm_config: dict[str, Any] | str
    """Older releases give only text."""


class Vllm(Routes):
    name, env = "vLLM", ENV
    public = frozenset(
        {"", "v1", "v2", "inference", "cohere", "invocations", "generate", "pooling", "classify"}
        | {"score", "generative_scoring", "rerank", "tokenize", "detokenize", "tokenizer_info"}
        | {"health", "health_generate", "ready", "readyz", "ping", "load", "metrics", "version"}
        | {"docs", "openapi.json"}
    )
    private = (
        "v1/load_lora_adapter",
        "v1/unload_lora_adapter",
        "v1/fault_tolerance",
        "inference/v1/abort_requests",
    )

    async def readiness(self, report: Report) -> Readiness:
        # This route answers without the flag too, so it shows only that the routes are there.
        await self._is_sleeping()
        if report.missing_flags is not None:
            return Readiness(report.missing_flags, report.weights_mib)
        # Asked only where the plugin is not loaded, since it takes seconds to answer.
        config = (await self._get("/server_info?config_format=json", _ServerInfo)).vllm_config
        enabled = isinstance(config, str) or config.get("model_config", {}).get("enable_sleep_mode")
        return Readiness([] if enabled else list(SLEEP_FLAGS["vllm"]), 0)

    async def sleep(self) -> None:
        # Level 1 keeps the weights in host memory. Level 2 would have to load them again.
        await self._reach(True, "/sleep?level=1")

    async def wake(self) -> None:
        await self._reach(False, "/wake_up")

    async def _reach(self, sleeping: bool, route: str) -> None:
        if await self._is_sleeping() != sleeping:
            await self._ask("POST", route)
            if await self._is_sleeping() != sleeping:
                raise Failed(f"vLLM took {route} and did not act on it")

    async def _is_sleeping(self) -> bool:
        return (await self._get("/is_sleeping", _Sleeping)).is_sleeping
