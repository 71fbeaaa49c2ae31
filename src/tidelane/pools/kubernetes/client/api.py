"""Calls to an API server. Each has a time-out, and none blocks the event loop.

The official client builds a large object for every pod that it sees. This one decodes only the
fields that `objects` declares, which lets a server follow a whole cluster between its requests.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec

from tidelane.model.errors import TidelaneError
from tidelane.pools.kubernetes.client.kubeconfig import RestConfig

CALL_TIMEOUT_S = 20.0
WATCH_S = 60
"""A watch is asked to end after this, so one that stays silent for longer has hung."""
MAX_RETRY_AFTER_S = 30.0
NO_ANSWER = 0


class ApiError(TidelaneError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def retryable(self) -> bool:
        """Whether the same call may well succeed later."""
        return self.status in (NO_ANSWER, 401, 409, 429) or self.status >= 500


class Api:
    def __init__(self, config: RestConfig) -> None:
        self._config = config
        self._session = aiohttp.ClientSession()
        # Apart from the calls, so that no number of open shells leaves them without a connection.
        self._streams = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._quiet_until_s = 0.0

    async def close(self) -> None:
        await self._session.close()
        await self._streams.close()

    async def call(
        self, method: str, path: str, body: object = None, query: Mapping[str, str] | None = None
    ) -> bytes:
        """A PATCH is a JSON merge patch."""
        timeout = aiohttp.ClientTimeout(total=CALL_TIMEOUT_S)
        async with self._open(method, path, body, query, timeout) as answer:
            return await answer.read()

    async def delete(self, path: str, uid: str, at_once: bool = False) -> None:
        """That very object, and not a later one of its name."""
        options = {"preconditions": {"uid": uid}, "gracePeriodSeconds": 0 if at_once else None}
        await self._end("DELETE", path, options)

    async def evict(self, path: str, uid: str, dry_run: bool = False) -> None:
        """Answers 429 while a disruption budget forbids it."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": path.rpartition("/")[2]},
            "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": ["All"] * dry_run},
        }
        await self._end("POST", f"{path}/eviction", eviction)

    async def _end(self, method: str, path: str, body: object) -> None:
        try:
            await self.call(method, path, body)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    @asynccontextmanager
    async def watch(
        self, path: str, query: Mapping[str, str]
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        query = {**query, "watch": "1", "allowWatchBookmarks": "1", "timeoutSeconds": str(WATCH_S)}
        timeout = aiohttp.ClientTimeout(total=WATCH_S + CALL_TIMEOUT_S)
        async with self._open("GET", path, None, query, timeout) as answer:
            yield _lines(answer)

    @asynccontextmanager
    async def stream(
        self, path: str, query: Sequence[tuple[str, str]], protocol: str
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                endpoint = await self._config.endpoint()
                socket = await self._streams.ws_connect(
                    endpoint.url + path,
                    params=query,
                    protocols=[protocol],
                    headers=endpoint.headers,
                    ssl=endpoint.tls,
                    server_hostname=endpoint.server_name,
                    proxy=endpoint.proxy,
                )
        except aiohttp.WSServerHandshakeError as error:
            hint = " Upgrade the Helm chart, which grants it." if error.status == 403 else ""
            message = f"the API server answered {error.status} to {path}.{hint}"
            raise ApiError(error.status, message) from None
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or "it took too long"
            raise ApiError(NO_ANSWER, f"no answer from the API server: {cause}") from None
        async with socket:
            yield socket

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        body: object,
        query: Mapping[str, str] | None,
        timeout: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if (wait_s := self._quiet_until_s - time.monotonic()) > 0:
            await asyncio.sleep(wait_s)
        kind = "merge-patch+json" if method == "PATCH" else "json"
        own = {"Content-Type": f"application/{kind}", "User-Agent": "tidelane"}
        url = "the API server"
        try:
            endpoint = await self._config.endpoint()
            url = endpoint.url
            async with self._session.request(
                method,
                url + path,
                params=query,
                data=None if body is None else msgspec.json.encode(body),
                headers=endpoint.headers | own,
                ssl=endpoint.tls,
                server_hostname=endpoint.server_name,
                proxy=endpoint.proxy,
                timeout=timeout,
            ) as answer:
                if not answer.ok:
                    raise await self._refusal(answer)
                yield answer
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or "it took too long"
            raise ApiError(NO_ANSWER, f"no answer from {url}: {cause}") from None

    async def _refusal(self, answer: aiohttp.ClientResponse) -> ApiError:
        text = await answer.text(errors="replace")
        status: dict[str, Any] = {}
        with suppress(msgspec.DecodeError):
            status = msgspec.json.decode(text, type=dict[str, Any])
        causes = [cause.get("reason") for cause in status.get("details", {}).get("causes", ())]
        if answer.status == 401:
            self._config.forget_token()
        # A disruption budget answers 429 as well, and that is no reason for every call to wait.
        elif answer.status == 429 and "DisruptionBudget" not in causes:
            after = answer.headers.get("Retry-After", "")
            wait_s = min(int(after) if after.isdecimal() else 1, MAX_RETRY_AFTER_S)
            self._quiet_until_s = time.monotonic() + wait_s
        message = status.get("message") or text.strip()[:200] or f"{answer.status} {answer.reason}"
        return ApiError(answer.status, message)


async def _lines(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """aiohttp's own lines have a limit that a pod can exceed."""
    rest = b""
    async for chunk in answer.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line
