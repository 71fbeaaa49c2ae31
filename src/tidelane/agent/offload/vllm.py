"""A vLLM replica's own sleep and wake routes."""

import time
from urllib.parse import unquote

import aiohttp

from tidelane.agent.offload import Failed, Outlook

ENV = {"VLLM_SERVER_DEV_MODE": "1"}
"""vLLM has the routes only in this mode, along with others that can run any code."""
ANSWER_S = 300

_FOR_CALLERS = frozenset(
    {"", "v1", "v2", "inference", "cohere", "invocations", "generate", "pooling", "classify"}
    | {"score", "rerank", "tokenize", "detokenize", "health", "ping", "load", "metrics", "version"}
    | {"docs", "openapi.json"}
)


def is_for_callers(target: str) -> bool:
    """It lists what is allowed, because each release of vLLM adds routes that control it."""
    path = unquote(target.partition("?")[0])
    segments = [segment for segment in path.split("/") if segment] or [""]
    return segments[0] in _FOR_CALLERS and ".." not in segments


class Vllm:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self._able, self._copy_ns = False, 0

    def outlook(self) -> Outlook:
        return Outlook(can_offload=self._able, copy_ns=self._copy_ns)

    async def prepare(self) -> None:
        try:
            await self._is_sleeping()
        except Failed:
            return
        self._able = True

    async def out(self) -> None:
        began_ns = time.monotonic_ns()
        # Level 1 keeps the weights in host memory. Level 2 would have to load them again.
        await self._reach(True, "/sleep?level=1")
        self._copy_ns = time.monotonic_ns() - began_ns

    async def back(self) -> None:
        await self._reach(False, "/wake_up")

    async def _reach(self, sleeping: bool, route: str) -> None:
        if await self._is_sleeping() != sleeping:
            await self._ask("POST", route)
            if await self._is_sleeping() != sleeping:
                raise Failed(f"vLLM took {route} and did not act on it")

    async def _is_sleeping(self) -> bool:
        answer = await self._ask("GET", "/is_sleeping")
        if not (isinstance(answer, dict) and "is_sleeping" in answer):
            raise Failed("its answer to /is_sleeping is not vLLM's")
        return bool(answer["is_sleeping"])

    async def _ask(self, method: str, route: str) -> object:
        timeout = aiohttp.ClientTimeout(total=ANSWER_S)
        try:
            async with self._session.request(method, self._url + route, timeout=timeout) as answer:
                if not answer.ok:
                    raise Failed(
                        f"vLLM answered {route} with {answer.status}. "
                        "Start it with --enable-sleep-mode."
                    )
                return await answer.json(content_type=None) if method == "GET" else None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise Failed(f"vLLM gave no answer to {route} ({type(error).__name__})") from None
