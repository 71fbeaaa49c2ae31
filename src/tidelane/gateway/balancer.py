"""One service's requests: which replica takes each, which wait, and what the answers teach."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import ceil
from time import monotonic
from typing import NamedTuple

from tidelane.gateway.affinity import Conversation, conversation_of
from tidelane.gateway.attempt import Attempt, Backend, Result
from tidelane.gateway.choice import RoutingPolicy
from tidelane.gateway.latency import FIRST_STALL_S, MIN_STALL_S, LearntCapacity, StallThreshold
from tidelane.gateway.traffic import TrafficMeter
from tidelane.model.protocol import Endpoint, Route
from tidelane.model.reports import Demand, ReplicaTraffic
from tidelane.model.units import SECOND

COOLDOWN_S = 0.25
"""How long a replica that could not be reached is passed over. The server's word comes later."""
REVISE_EVERY_S = 0.5

Eligible = Callable[[Endpoint], bool]


class ServiceGone(Exception):
    """The service was deleted while the request waited."""


class _Wish(NamedTuple):
    began_s: float
    conversation: Conversation | None
    eligible: Eligible | None


class ServiceBalancer:
    def __init__(self, route: Route, demand_rose: Callable[[], None]) -> None:
        self.traffic = TrafficMeter()
        self._demand_rose = demand_rose
        self._policy = RoutingPolicy()
        self._stall, self._learnt = StallThreshold(), LearntCapacity()
        self._backends: dict[str, Backend] = {}
        """Those in the route, and those that have left it with requests in flight."""
        self._waiting: deque[tuple[asyncio.Future[Attempt], _Wish]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        self.route = route
        self.reroute(route)

    @property
    def load(self) -> int:
        """Requests in flight or waiting."""
        return self.traffic.load

    @property
    def capacity(self) -> int:
        """How many requests one replica takes at once within the objective, from all gateways."""
        if (limit := self._learnt.limit) is None:
            return self.route.concurrency
        return min(limit * self.route.gateways, self.route.concurrency)

    def reroute(self, route: Route) -> None:
        if route.ttft_ns != self.route.ttft_ns:
            self._learnt = LearntCapacity()
        self.route = route
        self._routed: list[Backend] = []
        for endpoint in route.endpoints:
            backend = self._backends.setdefault(endpoint.allocation, Backend(endpoint))
            backend.endpoint, backend.unreachable = endpoint, False
            self._routed.append(backend)
        for allocation in self._backends.keys() & route.unreachable:
            self._backends[allocation].unreachable = True
        self._serve_waiting()

    def close(self) -> None:
        self._closed = True
        while self._waiting:
            if not (waiter := self._waiting.popleft()[0]).done():
                waiter.set_exception(ServiceGone())

    @contextmanager
    def counting(self) -> Iterator[None]:
        traffic, capacity = self.traffic, self.capacity
        traffic.requests += 1
        traffic.shift_load(1)
        known = max(ceil(traffic.reported_peak / capacity), len(self._routed))
        if traffic.load > known * capacity:
            self._demand_rose()
        try:
            yield
        finally:
            traffic.shift_load(-1)

    def try_pick(
        self, began_s: float, body: bytes = b"", eligible: Eligible | None = None
    ) -> Attempt | None:
        """A slot, if one is free and no earlier request waits for it."""
        if self._waiting or self._closed:
            return None
        return self._take_slot(_Wish(began_s, conversation_of(body), eligible))

    async def pick(
        self, began_s: float, body: bytes = b"", eligible: Eligible | None = None
    ) -> Attempt:
        if self._closed:
            raise ServiceGone
        waiter: asyncio.Future[Attempt] = asyncio.get_running_loop().create_future()
        self._waiting.append(entry := (waiter, _Wish(began_s, conversation_of(body), eligible)))
        self._serve_waiting()
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and not waiter.exception():
                waiter.result().close()
            elif entry in self._waiting:
                self._waiting.remove(entry)
                self._serve_waiting()
            raise

    def refused(self, status: int, began_s: float) -> None:
        """The gateway itself has answered with an error."""
        self.traffic.failures += status >= 500
        self.traffic.heads.add(monotonic() - began_s)

    def first_byte(self, attempt: Attempt, now_s: float) -> None:
        self.traffic.first_tokens.add(now_s - attempt.began_s)
        self._stall.observe(now_s - attempt.sent_s)
        self._learn_from(attempt, now_s)

    def finished(self, attempt: Attempt, now_s: float) -> None:
        backend, result = attempt.backend, attempt.result
        waited_s = 0 if attempt.last_byte_s else now_s - attempt.sent_s
        if result is Result.ANSWERED:
            backend.answers += 1
            backend.health.succeeded(now_s)
        elif result is Result.FAILED:
            backend.answers += 1
            backend.errors += 1
            backend.health.failed(now_s)
            # Without a head, the request goes elsewhere or the gateway answers it.
            self.traffic.failures += attempt.status > 0
        elif result is Result.ABANDONED:
            self._given_up(attempt, waited_s, now_s)
        if result is Result.DECLINED or (result is Result.FAILED and not attempt.status):
            self._cool_down(backend)
        if attempt.is_trial:
            stalled = waited_s > self._stall.seconds and not backend.attempts
            peer_answers_well = any(each.health.answers_well for each in self._routed)
            backend.health.end_trial(now_s, result is Result.FAILED or stalled, peer_answers_well)
        self._serve_waiting()

    def take_demand(self) -> Demand:
        replicas = []
        for backend in self._backends.values():
            endpoint, unhealthy = backend.endpoint, self._is_unhealthy(backend)
            if backend.answers or unhealthy:
                counts = backend.answers, backend.errors, unhealthy
                replicas.append(ReplicaTraffic(endpoint.allocation, endpoint.revision, *counts))
                backend.answers = backend.errors = 0
        busy = [backend for backend in self._backends.values() if backend.attempts]
        self._backends = {each.endpoint.allocation: each for each in (*self._routed, *busy)}
        slots_per_request = self.route.concurrency / self.capacity
        return self.traffic.take_demand(self.route.service, slots_per_request, tuple(replicas))

    def _take_slot(self, wish: _Wish) -> Attempt | None:
        now_s, route = monotonic(), self.route
        self._keep_revising()
        backends = self._routed
        if wish.eligible:
            backends = [each for each in backends if wish.eligible(each.endpoint)]
        for backend in backends:
            backend.health.check_for_stall(now_s, self._stall.seconds)
        # If all are ejected, the fault is more likely in the requests, or all are merely busy.
        admitted = [each for each in backends if not each.health.ejection] or backends
        if len(admitted) < len(backends):
            for backend in backends:
                if backend.health.is_due_for_trial(now_s) and self._has_free_slot(backend):
                    backend.health.begin_trial()
                    return Attempt(self, backend, wish.began_s, trial=True)
        if not (free := [each for each in admitted if self._has_free_slot(each)]):
            return None
        fill_to = 1 if self._learnt.missed_when_idle else ceil(self.capacity / route.gateways)
        chosen = self._policy.choose(free, fill_to, route.weights, wish.conversation)
        return Attempt(self, chosen, wish.began_s, trial=False)

    def _has_free_slot(self, backend: Backend) -> bool:
        return len(backend.attempts) < self.route.concurrency and not backend.cooling_down

    def _serve_waiting(self) -> None:
        while self._waiting:
            waiter, wish = self._waiting[0]
            if not waiter.done():
                if (attempt := self._take_slot(wish)) is None:
                    return
                waiter.set_result(attempt)
            self._waiting.popleft()

    def _given_up(self, attempt: Attempt, waited_s: float, now_s: float) -> None:
        """Callers rarely wait for `request_timeout`, so this is how a rollout sees a hang."""
        backend, stall_s = attempt.backend, self._stall.seconds
        if waited_s * SECOND > self.route.ttft_ns:
            self._learn_from(attempt, now_s)
        if waited_s > stall_s:
            backend.health.left_unanswered()
        if min(waited_s, now_s - backend.health.progress_s) > max(stall_s, FIRST_STALL_S):
            backend.answers += 1
            backend.errors += 1

    def _learn_from(self, attempt: Attempt, now_s: float) -> None:
        """Time in the gateway's queue is left out: it says nothing of what a replica can take."""
        backend, objective_ns = attempt.backend, self.route.ttft_ns
        if objective_ns and (attempt.status or not backend.health.ejection):
            in_flight = max(attempt.in_flight, len(backend.attempts))
            self._learnt.observe(now_s, in_flight, (now_s - attempt.sent_s) * SECOND > objective_ns)

    def _is_unhealthy(self, backend: Backend) -> bool:
        health = backend.health
        return health.ejection is not None and any(
            health.is_broken_beside(peer.health) for peer in self._routed
        )

    def _cool_down(self, backend: Backend) -> None:
        def resume() -> None:
            backend.cooling_down = False
            self._serve_waiting()

        if not backend.cooling_down:
            backend.cooling_down = True
            asyncio.get_running_loop().call_later(COOLDOWN_S, resume)

    def _keep_revising(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(REVISE_EVERY_S, self._revise)

    def _revise(self) -> None:
        """Runs for as long as there are requests."""
        now_s, self._timer = monotonic(), None
        self._stall.revise()
        self._learnt.revise(now_s)
        for backend in list(self._backends.values()):
            # A node that only the server cannot reach may still finish its answers.
            if backend.unreachable and now_s - backend.health.progress_s > MIN_STALL_S:
                for attempt in list(backend.attempts):
                    if attempt.on_lost:
                        attempt.on_lost()
            if backend.attempts:
                self._keep_revising()
        self._serve_waiting()
