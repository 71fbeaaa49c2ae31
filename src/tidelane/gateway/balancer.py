"""One service's requests: which replica takes each, which wait, and how many there are."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import ceil

from tidelane.model.protocol import Endpoint, Route
from tidelane.model.reports import Demand

COOLDOWN_S = 0.25
"""How long an endpoint that failed is passed over. The server's word on it comes later."""
LATENCY_SAMPLES = 256


class ServiceBalancer:
    def __init__(self, route: Route, demand_rose: Callable[[], None]) -> None:
        self.route = route
        self.load = 0
        """Requests in flight or waiting."""
        self._demand_rose = demand_rose
        self._in_flight: Counter[str] = Counter()
        self._cooling_down: set[str] = set()
        self._waiting: deque[asyncio.Future[Endpoint]] = deque()
        self._latencies_us: deque[int] = deque(maxlen=LATENCY_SAMPLES)
        self._peak = self._reported_peak = self._requests = self._failures = 0
        self._load_seconds = 0.0
        self._reported_at = self._changed_at = time.monotonic()

    def reroute(self, route: Route) -> None:
        self.route = route
        self._serve_waiting()

    async def acquire(self) -> Endpoint:
        if not self._waiting and (endpoint := self._take_slot()):
            return endpoint
        waiter: asyncio.Future[Endpoint] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release(waiter.result())
            elif waiter in self._waiting:
                self._waiting.remove(waiter)
            raise

    def release(self, endpoint: Endpoint) -> None:
        self._in_flight[endpoint.allocation] -= 1
        if not self._in_flight[endpoint.allocation]:
            del self._in_flight[endpoint.allocation]
        self._serve_waiting()

    def cool_down(self, endpoint: Endpoint) -> None:
        self._cooling_down.add(endpoint.allocation)
        asyncio.get_running_loop().call_later(COOLDOWN_S, self._end_cooldown, endpoint.allocation)

    @contextmanager
    def counting(self) -> Iterator[None]:
        self._requests += 1
        self._shift_load(1)
        try:
            yield
        finally:
            self._shift_load(-1)

    def answered(self, status: int, after_s: float) -> None:
        self._failures += status >= 500
        self._latencies_us.append(int(after_s * 1e6))

    def take_demand(self) -> Demand:
        self._shift_load(0)
        mean = self._load_seconds / max(self._changed_at - self._reported_at, 1e-9)
        latencies = tuple(self._latencies_us)
        demand = Demand(
            self.route.service, self._peak, mean, self._requests, self._failures, latencies
        )
        self._reported_peak, self._peak, self._reported_at = self._peak, self.load, self._changed_at
        self._load_seconds = self._requests = self._failures = 0
        self._latencies_us.clear()
        return demand

    def _take_slot(self) -> Endpoint | None:
        """The first with a free slot. Spreading would keep all GPUs a bit busy and starve jobs."""
        for endpoint in self.route.endpoints:
            id_ = endpoint.allocation
            if self._in_flight[id_] < self.route.concurrency and id_ not in self._cooling_down:
                self._in_flight[id_] += 1
                return endpoint
        return None

    def _serve_waiting(self) -> None:
        while self._waiting:
            if not self._waiting[0].done():
                if (endpoint := self._take_slot()) is None:
                    return
                self._waiting[0].set_result(endpoint)
            self._waiting.popleft()

    def _end_cooldown(self, allocation: str) -> None:
        self._cooling_down.discard(allocation)
        self._serve_waiting()

    def _shift_load(self, by: int) -> None:
        now = time.monotonic()
        self._load_seconds += self.load * (now - self._changed_at)
        self._changed_at = now
        self.load += by
        self._peak = max(self._peak, self.load)
        concurrency = self.route.concurrency
        known = max(ceil(self._reported_peak / concurrency), len(self.route.endpoints))
        if by > 0 and self.load > known * concurrency:
            self._demand_rose()
