"""A local copy of a collection, kept true by listing it and then watching it."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import msgspec

from tidelane.pools.kubernetes.client.api import Api, ApiError
from tidelane.pools.kubernetes.client.objects import ApiStruct, Object

log = logging.getLogger(__name__)
T = TypeVar("T", bound=Object)

PAGE = 500
FIRST_RETRY_S, LAST_RETRY_S = 0.1, 3.0
EXPIRED, FROM_THE_FUTURE = 410, 504
UNREADABLE = -1


class _ListMeta(ApiStruct, frozen=True):
    resource_version: str = "0"
    more: str = msgspec.field(default="", name="continue")


class _Page(ApiStruct, frozen=True):
    metadata: _ListMeta
    items: list[msgspec.Raw]


class _WatchEvent(ApiStruct, frozen=True):
    type: str
    object: msgspec.Raw


class Informer(Generic[T]):
    def __init__(
        self,
        api: Api,
        kind: type[T],
        path: str,
        changed: Callable[[T | None, T | None], None],
        query: Mapping[str, str] | None = None,
    ) -> None:
        self._api, self._path, self._changed, self._query = api, path, changed, dict(query or {})
        self._decode = msgspec.json.Decoder(kind).decode
        self.by_uid: dict[str, T] = {}
        self.listed = asyncio.Event()
        self.fault = ""
        """Why it may be out of date."""
        self._version = 0

    async def follow(self) -> None:
        retry_s, expired = FIRST_RETRY_S, True
        while True:
            try:
                if expired:
                    await self.relist()
                    expired = False
                await self._watch()
                retry_s = FIRST_RETRY_S
            except (ApiError, msgspec.DecodeError) as error:
                status = error.status if isinstance(error, ApiError) else UNREADABLE
                expired = expired or status in (EXPIRED, FROM_THE_FUTURE, UNREADABLE)
                if not (self.fault or status == EXPIRED):
                    log.warning("cannot follow %s: %s", self._path, error)
                self.fault = str(error)
                retry_s = min(retry_s * 2, LAST_RETRY_S)
            await asyncio.sleep(retry_s)

    def note(self, written: bytes) -> T:
        """Take in the answer to a write, so that the next decision does not repeat the write."""
        item = self._decode(written)
        if item.version > self._version:
            self._put(item)
        return item

    async def relist(self) -> None:
        found: dict[str, T] = {}
        query = {**self._query, "limit": str(PAGE)}
        while True:
            answer = await self._api.call("GET", self._path, query=query)
            page = msgspec.json.decode(answer, type=_Page)
            found.update((item.uid, item) for item in map(self._decode, page.items))
            if not page.metadata.more:
                break
            query["continue"] = page.metadata.more
        self._version = int(page.metadata.resource_version)
        for item in list(self.by_uid.values()):
            if item.uid not in found and item.version <= self._version:
                self._changed(self.by_uid.pop(item.uid), None)
        for item in found.values():
            self._put(item)
        self.fault = ""
        self.listed.set()

    async def _watch(self) -> None:
        query = {**self._query, "resourceVersion": str(self._version)}
        async with self._api.watch(self._path, query) as lines:
            self.fault = ""
            async for line in lines:
                event = msgspec.json.decode(line, type=_WatchEvent)
                if event.type == "ERROR":
                    status = msgspec.json.decode(event.object, type=dict[str, Any])
                    raise ApiError(status["code"], status.get("message", ""))
                if event.type == "BOOKMARK":
                    self._version = msgspec.json.decode(event.object, type=Object).version
                    continue
                item = self._decode(event.object)
                self._version = item.version
                self._put(item)
                if event.type == "DELETED":
                    self._changed(self.by_uid.pop(item.uid), None)

    def _put(self, item: T) -> None:
        before = self.by_uid.get(item.uid)
        if before is None or before.version < item.version:
            self.by_uid[item.uid] = item
            self._changed(before, item)
