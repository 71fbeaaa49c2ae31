"""A cloud as a `Provider`: the part that runs on the server's loop."""

import time
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

from msgspec.structs import replace

from tidelane.model.fleet import Instance, InstanceState, Inventory, Machine
from tidelane.model.specs.pool_cloud import CloudPoolSpec
from tidelane.pools.cloud.client import CloudClient
from tidelane.pools.provider import ProviderContext
from tidelane.pools.subprocess_proxy import SubprocessProxy


class CloudProvider:
    settle_s = 120.0
    """A cloud's reads are eventually consistent: an instance can be missing for a while."""
    list_every_s = 10.0

    def __init__(
        self, client: type[CloudClient[Any]], spec: CloudPoolSpec, context: ProviderContext
    ) -> None:
        if missing := [package for package in client.PACKAGES if not find_spec(package)]:
            raise ModuleNotFoundError(name=missing[0])
        self._spec, self._context = spec, context
        self._client = SubprocessProxy(partial(client, spec, context.cluster, context.url))
        self._lists_the_ended = client.LISTS_THE_ENDED
        self._missing_since_s: dict[str, float] = {}

    async def list_instances(self, machines: Sequence[Machine]) -> Inventory:
        inventory = await self._client.call(CloudClient.list_instances)
        if not self._lists_the_ended:
            return inventory
        # One that had ended would be listed, so one that is not was read from a stale copy.
        shown, now_s = {instance.machine for instance in inventory.instances}, time.monotonic()
        self._missing_since_s = {
            m.id: self._missing_since_s.get(m.id, now_s)
            for m in machines
            if m.seen and m.id not in shown
        }
        unlisted = tuple(
            Instance(id_, InstanceState.UNKNOWN)
            for id_, since_s in self._missing_since_s.items()
            if now_s - since_s < self.settle_s
        )
        return replace(inventory, instances=inventory.instances + unlisted)

    async def request(self, machines: Sequence[Machine]) -> None:
        tickets = {machine.id: self._context.ticket(machine.id) for machine in machines}
        await self._client.call(CloudClient.launch, machines[0].offer, tickets)

    async def terminate(self, machines: Sequence[Machine]) -> None:
        await self._client.call(CloudClient.terminate, {m.id: m.handle for m in machines})

    async def close(self) -> None:
        self._client.close()
