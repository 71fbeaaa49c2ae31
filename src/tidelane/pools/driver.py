"""Carrying out one pool's records through its provider, and reporting back."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence

from tidelane.host.daemon import woken
from tidelane.model.errors import TidelaneError
from tidelane.model.events import Event
from tidelane.model.fleet import (
    InventoryListed,
    Machine,
    MachineStage,
    PoolFailed,
    Requested,
    ReturnFailed,
)
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.tickets import without_tickets
from tidelane.model.units import SECOND
from tidelane.pools.provider import (
    Declined,
    Provider,
    ProviderContext,
    import_slow_libraries,
    open_provider,
)

log = logging.getLogger(__name__)

CALL_TIMEOUT_S = 120.0
MAX_CONCURRENT_CALLS = 8
RETRY_S = 5.0
MAX_DISCARDING_S = 15 * 60.0
WHILE_CHANGING_S = 2.0
MIN_INTERVAL_S = 0.02
MAX_REASON = 400


class PoolDriver:
    """Each pool has one, as a task of its own, so that a slow provider holds up only itself."""

    def __init__(
        self,
        context: ProviderContext,
        wake: asyncio.Event,
        records: Callable[[], tuple[PoolSpec | None, list[Machine]]],
        report: Callable[[Event], Awaitable[object]],
        inherited: Iterable[str],
    ) -> None:
        self._context, self._wake, self._records, self._report = context, wake, records, report
        self._attempted = set(inherited)
        """Requests that this server or an earlier one may have made. None is made twice."""
        self._returned_s: dict[str, float] = {}
        self._opened: tuple[PoolSpec, Provider] | None = None
        self._discarding = False
        """The provider may be deleting instances that have no record."""
        self._calls = asyncio.Semaphore(MAX_CONCURRENT_CALLS)

    async def run(self) -> None:
        """Ends when the pool is deleted and its last machine is gone."""
        try:
            while spec := self._records()[0] or await self._finish_discarding():
                try:
                    pause_s = await self.reconcile(spec)
                except TidelaneError as error:  # The server could not record a report.
                    log.warning("pool %s: %s", spec.name, error)
                    pause_s = RETRY_S
                await asyncio.sleep(MIN_INTERVAL_S)
                await woken(self._wake, pause_s)
        finally:
            await self._close()

    async def reconcile(self, spec: PoolSpec) -> float:
        """List the instances, and then act on the records. Returns the time until the next call."""
        began_ns = time.time_ns()
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                provider = await self._provider(spec)
                inventory = await provider.list_instances(self._records()[1])
        except Exception as error:
            await self._report(PoolFailed(spec.name, reason := _reason(spec, error)))
            for request, machines in self._by_request(MachineStage.REQUESTED).items():
                if request not in self._attempted:
                    await self._report(
                        Requested(spec.name, _ids(machines), 0, reason, declined=True)
                    )
            return RETRY_S
        self._discarding = inventory.discarding
        if self._records()[0] != spec:
            return 0
        await self._report(InventoryListed(spec.name, inventory, began_ns))
        calls = [
            self._request(spec, provider, m)
            for m in self._by_request(MachineStage.REQUESTED).values()
        ]
        returning = self._by_request(MachineStage.RETURNING)
        self._returned_s = {k: at_s for k, at_s in self._returned_s.items() if k in returning}
        calls += [
            self._terminate(spec, provider, machines)
            for request, machines in returning.items()
            if time.monotonic() - self._returned_s.get(request, -RETRY_S) >= RETRY_S
        ]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        settled = all(m.stage is MachineStage.JOINED for m in self._records()[1])
        every_s = provider.list_every_s
        return 0 if calls else every_s if settled else min(every_s, WHILE_CHANGING_S)

    async def _finish_discarding(self) -> PoolSpec | None:
        """A deleted pool's provider is listed until it has done. Returns a pool applied anew."""
        until_s = time.monotonic() + MAX_DISCARDING_S
        while self._discarding and self._opened and not self._records()[0]:
            spec, provider = self._opened
            if time.monotonic() >= until_s:
                log.warning("pool %s may have left instances. Look for them by its tag", spec.name)
                break
            try:
                async with asyncio.timeout(CALL_TIMEOUT_S):
                    self._discarding = (await provider.list_instances(())).discarding
            except Exception as error:
                log.warning("pool %s: %s", spec.name, _reason(spec, error))
            if self._discarding:
                await woken(self._wake, provider.list_every_s)
        return self._records()[0]

    async def _request(self, spec: PoolSpec, provider: Provider, machines: list[Machine]) -> None:
        error, declined = "", False
        if (request := machines[0].request) not in self._attempted:
            self._attempted.add(request)
            try:
                async with self._calls, asyncio.timeout(CALL_TIMEOUT_S):
                    await provider.request(machines)
            except Exception as failure:
                error, declined = _reason(spec, failure), isinstance(failure, Declined)
                self._discarding |= declined
        unsure_ns = int(provider.settle_s * SECOND)
        await self._report(Requested(spec.name, _ids(machines), unsure_ns, error, declined))
        self._attempted.discard(request)

    async def _terminate(self, spec: PoolSpec, provider: Provider, machines: list[Machine]) -> None:
        try:
            async with self._calls, asyncio.timeout(CALL_TIMEOUT_S):
                await provider.terminate(machines)
        except Exception as error:
            await self._report(ReturnFailed(spec.name, _ids(machines), _reason(spec, error)))
        finally:
            self._returned_s[machines[0].request] = time.monotonic()

    async def _provider(self, spec: PoolSpec) -> Provider:
        if self._opened is None or self._opened[0] != spec:
            await self._close()
            await import_slow_libraries(spec)
            self._opened = spec, open_provider(spec, self._context)
        return self._opened[1]

    async def _close(self) -> None:
        opened, self._opened = self._opened, None
        if opened:
            await opened[1].close()

    def _by_request(self, stage: MachineStage) -> dict[str, list[Machine]]:
        requests = defaultdict(list)
        for machine in sorted(self._records()[1], key=lambda machine: machine.rank):
            if machine.stage is stage:
                requests[machine.request].append(machine)
        return requests


def _ids(machines: Sequence[Machine]) -> tuple[str, ...]:
    return tuple(machine.id for machine in machines)


def _reason(spec: PoolSpec, error: Exception) -> str:
    if isinstance(error, TidelaneError):
        return " ".join(without_tickets(str(error)).split())[:MAX_REASON]
    if isinstance(error, TimeoutError):
        return f"its provider did not answer within {CALL_TIMEOUT_S:.0f}s"
    log.error("pool %s failed", spec.name, exc_info=error)
    return f"its provider failed with a {type(error).__name__}. The server's log has the details."
