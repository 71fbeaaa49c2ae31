"""What vLLM and SGLang have in common: routes for their callers, and routes that control them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, TypeVar
from urllib.parse import unquote

import aiohttp
import msgspec

from tidelane.agent.offload import Failed
from tidelane.agent.plugin.host import Report

ANSWER_S = 300
T = TypeVar("T")


class Readiness(NamedTuple):
    missing_flags: list[str]
    weights_mib: int
    """On one GPU; 0 if it does not say."""


class Routes(ABC):
    name: ClassVar[str]
    env: ClassVar[Mapping[str, str]] = {}
    """What its routes for sleeping need."""
    public: ClassVar[frozenset[str]]
    """First segments. What is allowed is listed, since each release adds routes that control it."""
    private: ClassVar[tuple[str, ...]] = ()
    """Paths that control it although they begin with a public segment."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    @classmethod
    def is_public(cls, target: str) -> bool:
        path = unquote(target.partition("?")[0])
        segments = [segment for segment in path.split("/") if segment not in ("", ".")] or [""]
        if ".." in segments or "/".join(segments).startswith(cls.private):
            return False
        return segments[0] in cls.public

    @abstractmethod
    async def readiness(self, report: Report) -> Readiness:
        """Whether it is set up to sleep."""

    @abstractmethod
    async def sleep(self) -> None: ...

    @abstractmethod
    async def wake(self) -> None: ...

    async def _get(self, route: str, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(await self._ask("GET", route), type=shape)
        except (msgspec.DecodeError, UnicodeError):
            raise Failed(f"its answer to {route} is not {self.name}'s") from None

    async def _ask(self, method: str, route: str, body: object = None) -> bytes:
        url, timeout = self._url + route, aiohttp.ClientTimeout(total=ANSWER_S)
        try:
            async with self._session.request(method, url, json=body, timeout=timeout) as answer:
                if answer.status == 401:
                    raise Failed(
                        f"{self.name} wants an API key for {route}. Start it without one, "
                        "since the gateway checks its callers"
                    )
                if not answer.ok:
                    raise Failed(f"{self.name} answered {route} with {answer.status}")
                return await answer.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            kind = type(error).__name__
            raise Failed(f"{self.name} gave no answer to {route} ({kind})") from None
