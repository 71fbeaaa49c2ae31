"""Own hosts, powered off and on through their BMCs. One that is on is a held instance."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from tidelane.formats.text import MIB, read_text
from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.fleet import Instance, InstanceState, Inventory, Machine, Offer
from tidelane.model.specs.pool_hosts import HostsPoolSpec
from tidelane.pools.hosts.ipmi import Ipmi
from tidelane.pools.hosts.redfish import Redfish
from tidelane.pools.provider import ProviderContext

BMC_TIMEOUT_S = 15.0
MAX_CONCURRENT_BMCS = 32
RETRY_S = 60.0
FORCE_AFTER_S = 600.0
"""How long a host gets to shut down by itself before its power is cut."""


class Bmc(Protocol):
    async def is_on(self, address: str, password: str) -> bool: ...

    async def power_on(self, address: str, password: str) -> None: ...

    async def power_off(self, address: str, password: str, force: bool) -> None: ...


class Hosts:
    settle_s = 60.0
    list_every_s = 30.0

    def __init__(self, spec: HostsPoolSpec) -> None:
        self._spec = spec
        self._redfish = Redfish(spec.bmc_user, spec.bmc_ca_file, spec.bmc_check_hostname)
        self._ipmi = Ipmi(spec.bmc_user)
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_BMCS)
        self._first_asked_s: dict[str, dict[str, float]] = {}
        """By request, and then by machine."""
        self._last_asked_s: dict[str, float] = {}

    async def list_instances(self, machines: Sequence[Machine]) -> Inventory:
        password = self._password()
        instances = await asyncio.gather(
            *(self._instance_of(node, password) for node in self._spec.bmc)
        )
        for asked in (self._first_asked_s, self._last_asked_s):
            for request in asked.keys() - {machine.request for machine in machines}:
                del asked[request]
        unknown = [instance for instance in instances if instance.state is InstanceState.UNKNOWN]
        others = f" (and {len(unknown) - 1} more)" if len(unknown) > 1 else ""
        offers = tuple(
            Offer(
                instance.machine,
                nodes=() if instance.state is InstanceState.UNKNOWN else (instance.machine,),
            )
            for instance in instances
        )
        return Inventory(offers, tuple(instances), f"{unknown[0].note}{others}" if unknown else "")

    async def request(self, machines: Sequence[Machine]) -> None:
        password = self._password()
        for machine in machines:
            bmc, address = self._bmc(machine.id)
            if not await bmc.is_on(address, password):
                await bmc.power_on(address, password)

    async def terminate(self, machines: Sequence[Machine]) -> None:
        request, now_s = machines[0].request, time.monotonic()
        if now_s - self._last_asked_s.get(request, -RETRY_S) < RETRY_S:
            return
        password = self._password()
        first_asked_s = self._first_asked_s.setdefault(request, {})

        async def power_off(machine: Machine) -> None:
            bmc, address = self._bmc(machine.id)
            async with self._slots:
                if await bmc.is_on(address, password):
                    # The clock starts even if the BMC refuses, or the host would stay on for ever.
                    force = now_s - first_asked_s.setdefault(machine.id, now_s) > FORCE_AFTER_S
                    await bmc.power_off(address, password, force)

        for failure in await asyncio.gather(*map(power_off, machines), return_exceptions=True):
            if failure:
                raise failure
        self._last_asked_s[request] = now_s

    async def close(self) -> None:
        await self._redfish.close()

    async def _instance_of(self, node: str, password: str) -> Instance:
        bmc, address = self._bmc(node)
        try:
            async with self._slots, asyncio.timeout(BMC_TIMEOUT_S):
                on = await bmc.is_on(address, password)
        except (TidelaneError, TimeoutError) as error:
            note = f"cannot use the BMC of {node} at {address}: {str(error) or 'no answer'}"
            return Instance(node, InstanceState.UNKNOWN, note=note)
        return (
            Instance(node, InstanceState.HELD)
            if on
            else Instance(node, InstanceState.GONE, note="powered off")
        )

    def _bmc(self, node: str) -> tuple[Bmc, str]:
        address = self._spec.bmc[node]
        return self._ipmi if address.startswith("ipmi:") else self._redfish, address

    def _password(self) -> str:
        """Read each time, so that it can be rotated."""
        # A whole path shows where the server looked, and "-" must not be its standard input.
        path = Path(self._spec.bmc_password_file or "").absolute()
        try:
            return read_text(path, MIB).rstrip("\r\n")
        except Refused as refusal:
            raise TidelaneError(f"bmc_password_file, on the server: {refusal}") from None


def open_pool(spec: HostsPoolSpec, _: ProviderContext) -> Hosts:
    return Hosts(spec)
