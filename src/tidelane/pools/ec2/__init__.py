"""Instances on Amazon EC2."""

import time
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

from tidelane.model.fleet import Instance, InstanceState, Inventory, Machine
from tidelane.model.specs.pool_ec2 import Ec2PoolSpec
from tidelane.pools.boot import boot_script
from tidelane.pools.ec2.client import Ec2Client, InstanceLaunch
from tidelane.pools.provider import ProviderContext
from tidelane.pools.subprocess_proxy import SubprocessProxy

SETTLE_S = 120.0
"""EC2's reads are eventually consistent: an instance can be missing from them for a while."""


class Ec2:
    settle_s = SETTLE_S
    list_every_s = 10.0  # A spot notice comes two minutes ahead.

    def __init__(self, spec: Ec2PoolSpec, context: ProviderContext) -> None:
        self._spec, self._context = spec, context
        self._client = SubprocessProxy(
            partial(Ec2Client, spec.written(), context.cluster, context.url)
        )
        self._last = Inventory()
        self._missing_since_s: dict[str, float] = {}

    async def list_instances(self, machines: Sequence[Machine]) -> Inventory:
        self._last = inventory = await self._client.call(Ec2Client.list_instances)
        shown, now_s = {instance.machine for instance in inventory.instances}, time.monotonic()
        # An instance that has ended is listed as terminated for an hour, so one that is simply
        # not listed has more likely been read from a stale copy.
        self._missing_since_s = {
            m.id: self._missing_since_s.get(m.id, now_s)
            for m in machines
            if m.seen and m.id not in shown
        }
        unlisted = [id_ for id_, at_s in self._missing_since_s.items() if now_s - at_s < SETTLE_S]
        instances = inventory.instances + tuple(
            Instance(id_, InstanceState.UNKNOWN) for id_ in unlisted
        )
        return Inventory(inventory.offers, instances, inventory.trouble)

    async def request(self, machines: Sequence[Machine]) -> None:
        offer = next((o for o in self._last.offers if o.name == machines[0].offer), None)
        launches = [
            InstanceLaunch(m.id, boot_script(self._spec, offer, self._context.ticket(m.id)))
            for m in machines
        ]
        await self._client.call(Ec2Client.launch, machines[0].offer, launches)

    async def terminate(self, machines: Sequence[Machine]) -> None:
        await self._client.call(Ec2Client.terminate, {m.id: m.handle for m in machines})

    async def close(self) -> None:
        self._client.close()


def open_pool(spec: Ec2PoolSpec, context: ProviderContext) -> Ec2:
    if not find_spec("boto3"):
        raise ModuleNotFoundError(name="boto3")
    return Ec2(spec, context)
