"""The real core and the real driver, against a provider that fails in every way that it can."""

import asyncio
import random
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

from msgspec.structs import replace

from harness.cloud import Cloud, pool
from harness.core import job, node
from tidelane.core.state.pools import declared_pool
from tidelane.model.errors import TidelaneError
from tidelane.model.events import NodeSilent
from tidelane.model.fleet import Instance, InstanceState, Inventory, Offer
from tidelane.model.units import MINUTE, NEVER, SECOND
from tidelane.pools import driver
from tidelane.pools.provider import Declined

TICK_NS = MINUTE
STORMY_TICKS, MAX_TICKS = 14, 200


class Crash(BaseException):
    """The server dies here."""


@dataclass
class CloudInstance:
    listed_ns: int
    boots_ns: int
    state: InstanceState = InstanceState.HELD


class Provider:
    settle_s, list_every_s = 120, 10

    def __init__(self, storm, name, most):
        self.storm, self.name, self.max, self.instances = storm, name, most, {}
        self.offers = (Offer("a", together=storm.random.random() < 0.3), Offer("b"))

    async def list_instances(self, _):
        if self.storm.strikes(0.15):
            raise TidelaneError("throttled")
        listed = {k: i for k, i in self.instances.items() if i.listed_ns <= self.storm.cloud.now}
        return Inventory(self.offers, tuple(Instance(name, i.state) for name, i in listed.items()))

    async def request(self, machines):
        storm, now = self.storm, self.storm.cloud.now
        storm.may_crash()
        if storm.strikes(0.15):
            raise Declined("no capacity")
        for machine in machines:
            if storm.strikes(0.1):
                raise TidelaneError("failed before creating all of it")
            assert machine.id not in storm.created, "asked for twice"
            storm.created.add(machine.id)
            boots_ns = NEVER if storm.strikes(0.1) else now + storm.random.randint(1, 3) * MINUTE
            self.instances[machine.id] = CloudInstance(
                now + storm.strikes(0.4) * 110 * SECOND, boots_ns
            )
        storm.may_crash()
        if storm.strikes(0.15):
            raise TidelaneError("failed after creating it")

    async def terminate(self, machines):
        self.storm.may_crash()
        if self.storm.strikes(0.5):
            raise TidelaneError("cannot terminate")
        for name in (machine.id for machine in machines):
            if name in self.instances and self.instances[name].listed_ns <= self.storm.cloud.now:
                self.end(name)

    def end(self, name):
        del self.instances[name]
        self.storm.cloud.send(NodeSilent(name))

    def tick(self):
        cloud = self.storm.cloud
        for name, instance in list(self.instances.items()):
            if self.storm.strikes(0.04):
                self.end(name)
            elif self.storm.strikes(0.04):
                instance.state = InstanceState.ENDING
            elif instance.boots_ns <= cloud.now:
                instance.boots_ns = NEVER
                cloud.send(replace(node(name, gpus=2), pool=self.name))


class Storm:
    def __init__(self, seed):
        self.random, self.cloud = random.Random(seed), Cloud()
        self.raging, self.dead, self.created, self.crashes = True, False, set(), 0
        self.providers = {name: Provider(self, name, self.random.randint(2, 3)) for name in "pq"}
        timing = {"idle_timeout": "2m", "start_timeout": "5m", "lead_time": "2m"}
        for name, provider in self.providers.items():
            self.cloud.submit(pool(name, gpu="H100:2", nodes=f"0..{provider.max}", **timing))
        self._start_drivers()

    def strikes(self, odds):
        return self.raging and self.random.random() < odds

    def may_crash(self):
        self.dead = self.dead or self.strikes(0.03)
        if self.dead:
            raise Crash

    async def play(self):
        cloud, jobs = self.cloud, []
        for tick in range(MAX_TICKS):
            self.raging = tick < STORMY_TICKS
            if self.strikes(0.5):
                jobs.append(name := f"j{tick}")
                cloud.submit(job(name, self.random.randint(1, 2), nodes=self.random.randint(1, 2)))
            if jobs and self.strikes(0.1):
                cloud.cancel(self.random.choice(jobs))
            for name in sorted(cloud.running):
                if self.random.random() < (0.3 if self.raging else 1):
                    cloud.finish(name)
            await self._drive()
            cloud.now += TICK_NS
            cloud.send()
            held = any(provider.instances for provider in self.providers.values())
            unfinished = [name for name in jobs if cloud.workload(name).finished_ns is None]
            if not (self.raging or held or cloud.machines() or unfinished):
                assert {cloud.state_of(name) for name in jobs} <= {"succeeded", "cancelled"}
                return
        raise AssertionError(f"left over: {unfinished}, {cloud.machines()}")

    async def _drive(self):
        for name, provider in self.providers.items():
            provider.tick()
            try:
                await self.drivers[name].reconcile(declared_pool(self.cloud.state, name))
            except Crash:
                self.dead, self.crashes = False, self.crashes + 1
                self.cloud.restart()
                self._start_drivers()
            assert len(provider.instances) <= provider.max, "the pool is above its limit"
            recorded = {machine.id for machine in self.cloud.machines()}
            assert provider.instances.keys() <= recorded, "an instance has no record"

    def _start_drivers(self):
        inherited = {machine.request for machine in self.cloud.machines()}
        self.drivers = {
            name: driver.PoolDriver(provider, None, self._records_of(name), self._tell, inherited)
            for name, provider in self.providers.items()
        }

    def _records_of(self, name):
        return lambda: (
            declared_pool(self.cloud.state, name),
            [machine for machine in self.cloud.machines() if machine.pool == name],
        )

    async def _tell(self, event):
        self.may_crash()
        self.cloud.send(event)


def weather(seed):
    """Plays one seed to its end, and returns the storm."""
    storm = Storm(seed)
    clock = SimpleNamespace(
        time_ns=lambda: storm.cloud.now, monotonic=lambda: storm.cloud.now / SECOND
    )

    def unexpected(*_, exc_info):
        raise exc_info

    # Each driver is given its provider in place of a context.
    with (
        patch.multiple(driver, time=clock, open_provider=lambda _, provider: provider),
        patch.object(driver.log, "error", unexpected),
    ):
        try:
            asyncio.run(storm.play())
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return storm
