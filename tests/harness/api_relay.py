"""A relay in front of a real API server, which can throttle its client or fall silent."""

import asyncio
import ssl
import threading
from collections import Counter
from contextlib import suppress

import aiohttp
from aiohttp import web

from tidelane.host.listening import free_port


class ApiRelay:
    def __init__(self, kubernetes):
        self._upstream, self._port = kubernetes.url, free_port()
        self._tls = ssl.create_default_context(cafile=kubernetes.folder / "ca.crt")
        self.url = f"http://127.0.0.1:{self._port}"
        self.mode = "open"
        """Or `throttling`, `deaf` (watches hear nothing) or `hung` (calls get no answer)."""
        self.seen = Counter()
        self._stale = set()
        self._watches = set()
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._call(self._start())
        return self

    def __exit__(self, *_):
        self._call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def expire_watches(self):
        """Cut them, and send the next of each to a version that the API server has forgotten."""
        for path, answer in list(self._watches):
            self._stale.add(path)
            self._loop.call_soon_threadsafe(answer.close)

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=self._tls))
        self._runner = web.ServerRunner(web.Server(self._relay), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()

    async def _stop(self):
        await self._runner.cleanup()
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._session.close()

    async def _relay(self, request):
        query, watching = dict(request.query), "watch" in request.query
        if self.mode == "throttling":
            self.seen[429] += 1
            return web.Response(status=429, text="Too many requests", headers={"Retry-After": "1"})
        if watching and request.path in self._stale:
            self._stale.discard(request.path)
            query["resourceVersion"] = "1"
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type")}
        url, body = self._upstream + request.path, await request.read()
        response = web.StreamResponse(status=502)
        with suppress(aiohttp.ClientError, OSError):
            async with self._session.request(
                request.method, url, params=query, headers=headers, data=body
            ) as answer:
                self.seen[request.method] += 1
                if watching:
                    self._watches.add((request.path, answer))
                try:
                    response.set_status(answer.status)
                    await self._pass_back(request, answer, response, watching)
                finally:
                    self._watches.discard((request.path, answer))
        return response

    async def _pass_back(self, request, answer, response, watching):
        if watching:
            await response.prepare(request)
        async for chunk in answer.content.iter_any():
            while self.mode == "hung":
                await asyncio.sleep(0.05)
            self.seen[410] += b'"code":410' in chunk
            if not (watching and self.mode == "deaf"):
                await response.prepare(request)
                await response.write(chunk)
