"""Standing between a pod and callers that reach it by its own address, as those of a Service do.

A request sets off the reflex here, as one from the gateway does in `proxy.py`. A pod that sleeps
stays Ready: its probes are answered for it, and its requests go to a peer that is awake, or wait.
"""

import asyncio
import logging
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import aiohttp

from tidelane.agent.pod_network import ListeningPort, PodNetwork, find_listening
from tidelane.agent.reflex import Reflex
from tidelane.agent.replica import PROBE_TIMEOUT_S, Replica
from tidelane.agent.runtime import Running
from tidelane.gateway.downstream import MAX_HELD_BYTES, Request, Server
from tidelane.gateway.messages import Response, failure
from tidelane.gateway.upstream import Outcome, Upstreams
from tidelane.host.daemon import race
from tidelane.model.protocol import PASSED_ON_HEADER, Calls, Launch

log = logging.getLogger(__name__)

STARTING_POLL_S, POLL_S, WAKING_POLL_S = 0.1, 1.0, 0.02
WAKE_TIMEOUT_S = 120.0
PASSIVE_PATHS = frozenset({"/health", "/ping", "/metrics", "/load", "/version", "/v1/models"})
"""What monitors and routers poll. A GET of these pauses no job and wakes no pod."""


class Interceptor:
    def __init__(
        self, launch: Launch, running: Running, reflex: Reflex, waiting: Callable[[], None]
    ) -> None:
        """`waiting` is called when a request begins to wait for a wake."""
        assert launch.serving
        self._launch, self._running, self._reflex = launch, running, reflex
        self._port, self._health = launch.serving.port, launch.serving.health
        self._on_waiting, self._network = waiting, PodNetwork()
        self._upstreams = Upstreams(dial=self._network.dial)
        self._server = Server(self._handle, MAX_HELD_BYTES)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                force_close=True, socket_factory=lambda to: self._network.new_socket(to[0])
            )
        )
        """Its calls come from inside the pod, and so are not diverted."""
        self.peers: tuple[str, ...] = ()
        """The URLs of its controller's other pods that are awake."""
        self._in_hand = self._peak = self._waiting = 0
        self._stopping = self._bypassed = False

    async def close(self) -> None:
        for connection in list(self._server.connections):
            connection.transport.abort()
        await self.session.close()
        self._network.close()

    async def listening(self) -> ListeningPort:
        while not (found := await self._look()):
            await asyncio.sleep(STARTING_POLL_S)
        return found

    async def run(
        self, replica: Replica, became_ready: Callable[[], None], complain: Callable[[str], None]
    ) -> None:
        """The kubelet judges the pod's health and restarts it. This only follows its port."""
        self._replica = replica
        await race(self._server.close_idle(), self._follow_port(became_ready, complain))

    def stop(self) -> None:
        """Requests still come while the Service forgets the pod, and they are served."""
        self._stopping = self._server.draining = True

    def calls(self, allocation: str) -> Calls:
        """Since it was last asked."""
        peak, self._peak = self._peak, self._in_hand
        return Calls(allocation, peak, needed=self._bypassed or self._waiting > 0)

    async def _follow_port(
        self, became_ready: Callable[[], None], complain: Callable[[str], None]
    ) -> None:
        while True:
            found, diverted = await self.listening(), False
            try:
                self._network.open(found.pid)
                listener = await asyncio.to_thread(self._network.divert, self._port)
            except OSError as error:
                log.error("cannot intercept %s, so it lends nothing: %s", self._launch.name, error)
            else:
                await self._server.accept(listener, None)
                diverted = True
            try:
                watching = self._watch_callers(found.listeners, diverted)
                await race(watching, self._announce(diverted, became_ready))
            finally:
                if diverted:  # Or the kubelet's TCP probes would pass with the server gone.
                    self._server.stop_accepting()
            if self._replica.asleep and not self._stopping:
                # The kubelet would start it again awake, on memory that a job now has.
                complain("its server ended while it slept")

    async def _announce(self, diverted: bool, became_ready: Callable[[], None]) -> None:
        while diverted and not (self._replica.asleep or await self._is_healthy()):
            await asyncio.sleep(STARTING_POLL_S)
        self._replica.ready = True
        became_ready()
        await asyncio.Event().wait()

    async def _is_healthy(self) -> bool:
        if self._health is None:
            return True
        with suppress(OSError, aiohttp.ClientError):
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                async with self.session.get(self._replica.url + self._health) as answer:
                    return answer.ok
        return False

    async def _watch_callers(self, listeners: frozenset[int], diverted: bool) -> None:
        """Returns when the port has closed, even if it was opened again since the last look.

        A connection from before the diversion may carry a request at any time. While there is
        one, the pod counts as busy.
        """
        earlier: frozenset[int] | None = None
        async with AsyncExitStack() as busy:
            while (found := await self._look()) and found.listeners & listeners:
                listeners = found.listeners
                earlier = (found.callers if earlier is None else earlier) & found.callers
                earlier -= {0, *self._own_inodes()}
                bypassed = bool(earlier) or not diverted
                if bypassed and not self._bypassed:
                    await busy.enter_async_context(self._reflex.clearing(self._launch.devices))
                    busy.enter_context(self._replica.handling())
                    busy.callback(setattr, self, "_bypassed", False)
                    self._bypassed = True
                elif not bypassed:
                    await busy.aclose()
                await asyncio.sleep(POLL_S)

    def _own_inodes(self) -> Iterator[int]:
        for connection in self._server.connections:
            if not connection.transport.is_closing():
                yield os.fstat(connection.transport.get_extra_info("socket").fileno()).st_ino

    async def _look(self) -> ListeningPort | None:
        return await asyncio.to_thread(find_listening, self._running.pids(), self._port)

    async def _handle(self, request: Request) -> Response | None:
        await request.read()
        replica, path = self._replica, urlsplit(request.target).path
        may_pass_on = not request.headers.pop(PASSED_ON_HEADER, None)
        if replica.hides(request.target):
            return failure(404, "this path is not open to the callers of a model server.")
        if request.method in ("GET", "HEAD"):
            by_kubelet = request.headers.get("User-Agent", "").startswith("kube-probe/")
            is_probe = by_kubelet or request.target == self._health
            if replica.asleep and (is_probe or path in ("/health", "/ping")):
                return Response(200)
            if is_probe or path in PASSIVE_PATHS:
                if replica.asleep and not replica.answers_asleep:
                    return failure(503, "this pod sleeps.")
                return _answer(request, await self._forward(request))
        give_up_s = time.monotonic() + WAKE_TIMEOUT_S
        if not self._serves and may_pass_on and await self._pass_on(request):
            return None
        with self._counted():
            while not self._serves:
                if self._stopping or time.monotonic() > give_up_s:
                    return failure(503, "this pod sleeps, and has no GPU to wake on.")
                await self._await_wake()
                if not self._serves and may_pass_on and await self._pass_on(request):
                    return None
            with replica.handling():
                async with self._reflex.clearing(self._launch.devices):
                    outcome = await self._forward(request)
        if outcome is Outcome.UNREACHABLE and may_pass_on and await self._pass_on(request):
            return None
        return _answer(request, outcome)

    @property
    def _serves(self) -> bool:
        return self._replica.accepting or (self._stopping and not self._replica.asleep)

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self._in_hand += 1
        self._peak = max(self._peak, self._in_hand)
        try:
            yield
        finally:
            self._in_hand -= 1

    async def _await_wake(self) -> None:
        """Or for a while, after which there may be a peer."""
        self._waiting += 1
        try:
            if self._waiting == 1:
                self._on_waiting()
            until_s = time.monotonic() + POLL_S
            while not self._serves and time.monotonic() < until_s:
                await asyncio.sleep(WAKING_POLL_S)
        finally:
            self._waiting -= 1

    async def _forward(self, request: Request) -> Outcome:
        """To the address that the caller used. A server may trust what comes from loopback."""
        host = request.connection.transport.get_extra_info("sockname")[0].removeprefix("::ffff:")
        url = f"http://[{host}]:{self._port}" if ":" in host else f"http://{host}:{self._port}"
        return await self._upstreams.forward(request, url, request.target, None)

    async def _pass_on(self, request: Request) -> bool:
        """Returns whether a peer took it. One that may have begun on it is not followed by more."""
        for url in random.sample(self.peers, len(self.peers)):
            request.headers[PASSED_ON_HEADER] = "1"
            outcome = await self._upstreams.forward(request, url, request.target, None)
            request.headers.pop(PASSED_ON_HEADER, None)
            if outcome is not Outcome.UNREACHABLE:
                return True
        return False


def _answer(request: Request, outcome: Outcome) -> Response | None:
    if request.answering:
        return None
    gone = outcome is Outcome.UNREACHABLE
    return failure(502, "the pod is not listening." if gone else "the pod dropped the connection.")
