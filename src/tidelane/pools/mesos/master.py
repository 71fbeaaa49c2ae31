"""HTTP calls to whichever Mesos master leads."""

import asyncio
from base64 import b64encode
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from tidelane.formats.text import read_text
from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.specs.pool_mesos import MesosPoolSpec

Json = dict[str, Any]

SCHEDULER_API, OPERATOR_API = "/api/v1/scheduler", "/api/v1"
CONNECT_S, ANSWER_S = 5.0, 20.0
MAX_REDIRECTS = 3
MAX_RECORD_BYTES = 64 << 20


class Rejected(TidelaneError):
    """The leader answered, and did nothing."""


class Master:
    def __init__(self, spec: MesosPoolSpec) -> None:
        self._spec, self._leader = spec, spec.masters[0]

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_S))

    async def ask(self, call: str) -> Json:
        """A call of the operator API that only reads, such as `GET_AGENTS`."""
        with self._translated_errors():
            async with await self._post_to_any(OPERATOR_API, {"type": call}) as response:
                return dict(msgspec.json.decode(await response.read()).get(call.lower(), {}))

    async def subscribe(self, call: Json) -> aiohttp.ClientResponse:
        """The caller judges by heartbeats how long the stream may be silent."""
        with self._translated_errors():
            return await self._post_to_any(SCHEDULER_API, call)

    async def send(self, call: Json, stream_id: str) -> None:
        """It goes to no other master, since a stream's id is good only where it was given."""
        with self._translated_errors():
            headers = {"Mesos-Stream-Id": stream_id}
            async with await self._post(self._leader, SCHEDULER_API, call, headers) as response:
                if response.status != 202:
                    raise await self._refusal(call, response)

    async def close(self) -> None:
        await self._session.close()

    async def _post_to_any(self, path: str, call: Json) -> aiohttp.ClientResponse:
        causes = []
        for url in dict.fromkeys((self._leader, *self._spec.masters)):
            try:
                for _ in range(MAX_REDIRECTS):
                    response = await self._post(url, path, call, {})
                    if response.status != 307:
                        break
                    response.release()
                    url = _redirected(url, response.headers.get("Location", ""))
            except aiohttp.ClientError as error:
                causes.append(f"{url}: {error}")
                continue
            if response.status == 200:
                self._leader = url
                return response
            if response.status not in (307, 503):
                raise await self._refusal(call, response)
            response.release()
            causes.append(f"{url} knows of no leader that is ready")
        raise TidelaneError(f"no Mesos master answers. {'; '.join(causes)}")

    async def _post(
        self, url: str, path: str, call: Json, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        headers = {"Accept": "application/json", **self._authorization(), **headers}
        try:
            async with asyncio.timeout(ANSWER_S):
                return await self._session.post(
                    url.rstrip("/") + path, json=call, headers=headers, allow_redirects=False
                )
        except TimeoutError:
            raise aiohttp.ServerTimeoutError("it does not answer") from None

    def _authorization(self) -> dict[str, str]:
        """The secret is read each time, so that it can be rotated."""
        if not self._spec.secret_file:
            return {}
        try:
            secret = read_text(Path(self._spec.secret_file).absolute(), 4096).rstrip("\r\n")
        except Refused as refusal:
            raise Rejected(f"secret_file, on the server: {refusal}") from None
        pair = f"{self._spec.principal}:{secret}".encode()
        return {"Authorization": f"Basic {b64encode(pair).decode()}"}

    async def _refusal(self, call: Json, response: aiohttp.ClientResponse) -> TidelaneError:
        async with response:
            text = (await response.content.read(300)).decode(errors="replace")
        if response.status == 401 and self._spec.secret_file:
            return Rejected(
                "Mesos does not accept its credentials. Check principal and secret_file."
            )
        if response.status == 401:
            return Rejected("Mesos asks for credentials. Add principal and secret_file.")
        kind = Rejected if response.status < 500 else TidelaneError
        return kind(f"Mesos refused {call['type']}: {response.status} {text or response.reason}")

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.ClientError as error:
            raise TidelaneError(f"lost the Mesos master {self._leader}: {error}") from None
        except msgspec.DecodeError:
            raise TidelaneError(f"{self._leader} is not a Mesos master. Correct masters.") from None


async def records(stream: aiohttp.StreamReader) -> AsyncIterator[Json]:
    """RecordIO: a length in decimal, a newline, and that many bytes."""
    while line := await stream.readline():
        if not line.strip().isdigit() or int(line) > MAX_RECORD_BYTES:
            raise TidelaneError(f"Mesos sent {line[:20]!r} for the length of an event")
        yield msgspec.json.decode(await stream.readexactly(int(line)), type=Json)


def _redirected(url: str, location: str) -> str:
    """Masters write `//host:port/path`, and their manual has `host:port`. TLS is never dropped."""
    leader = urlsplit(location if "//" in location else f"//{location}")
    return f"{urlsplit(url).scheme}://{leader.netloc}"
