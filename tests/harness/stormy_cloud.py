"""The real core and the real driver, against providers that fail in every way that they can.

A provider is a model here, or the real class in front of its service's double.
"""

import asyncio
import random
import secrets
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

from msgspec.structs import replace

from harness.accounts import in_process
from harness.cloud import Cloud, pool
from harness.core import job, node
from tidelane.core.state.pools import declared_pool
from tidelane.model.errors import TidelaneError
from tidelane.model.events import NodeSilent
from tidelane.model.fleet import Instance, InstanceState, Inventory, Offer
from tidelane.model.units import MINUTE, NEVER, SECOND
from tidelane.pools import driver
from tidelane.pools.provider import Declined, ProviderContext, open_provider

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
    fields = {"gpu": "H100:2"}
    settle_s, list_every_s = 120, 10

    def __init__(self, storm, name, most):
        self.storm, self.name, self.max, self.instances = storm, name, most, {}
        self.offers = (Offer("a", together=storm.random.random() < 0.3), Offer("b"))

    def open(self, _):
        return self

    def held(self):
        return list(self.instances)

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


class RealProvider:
    """A pool whose provider is the product's, and whose faults come from its service."""

    def __init__(self, storm, name, most):
        self.storm, self.name, self.max, self.boots_ns = storm, name, most, {}
        self.account = storm.account
        self.fields = {"gpu": None} | self.account.fields
        if "zones" in self.fields:
            self.fields["spot"] = storm.random.choice([True, False, "prefer"])

    def open(self, spec):
        folder, ticket = self.storm.folder, "ticket-{}".format
        context = ProviderContext(self.storm.cluster, "https://head", folder, ticket, lambda: None)
        self.storm.opened.append(provider := open_provider(spec, context))
        return provider

    def held(self):
        return [each.node for each in self.account.held(self.name)]

    def tick(self):
        storm, cloud = self.storm, self.storm.cloud
        self.account.settle()
        for each in sorted(self.account.held(self.name), key=lambda each: each.node):
            if each.node not in self.boots_ns:
                storm.created.add(each.node)
                delay_ns = storm.random.randint(0, 2) * MINUTE
                self.boots_ns[each.node] = NEVER if storm.strikes(0.1) else cloud.now + delay_ns
            if storm.strikes(0.04):
                self.account.take_away(each.node)
            elif each.spot and storm.strikes(0.08):
                self.account.give_notice(each.node)
            elif self.boots_ns[each.node] <= cloud.now:
                self.boots_ns[each.node] = NEVER
                cloud.send(replace(node(each.node, gpus=self.account.gpus[1]), pool=self.name))
        for name in sorted(self.boots_ns.keys() - set(self.held())):
            del self.boots_ns[name]
            cloud.send(NodeSilent(name))


class Storm:
    def __init__(self, seed, account=None, folder=None):
        self.account, self.folder, self.cluster = account, folder, secrets.token_hex(4)
        self.opened, self.faults, self.above_limit, self._spell = [], 0, False, []
        self.random, self.cloud = random.Random(seed), Cloud()
        self.raging, self.dead, self.created, self.crashes = True, False, set(), 0
        kind = RealProvider if account else Provider
        self.providers = {name: kind(self, name, self.random.randint(2, 3)) for name in "pq"}
        timing = {"idle_timeout": "2m", "start_timeout": "5m", "lead_time": "2m"}
        for name, provider in self.providers.items():
            self.cloud.submit(pool(name, nodes=f"0..{provider.max}", **timing, **provider.fields))
        self._start_drivers()

    def strikes(self, odds):
        return self.raging and self.random.random() < odds

    def may_crash(self):
        self.dead = self.dead or self.strikes(0.03)
        if self.dead:
            raise Crash

    def fault(self, step):
        """What the service does to a call. Faults come in spells, since SDKs try again."""
        self.above_limit |= any(len(p.held()) > p.max for p in self.providers.values())
        self.dead = self.dead or (step != "list" and self.strikes(0.03))
        if self.dead:  # Nothing more of this server's reaches the service.
            return "error"
        if self.strikes(0.2 if step == "create" else 0):
            self.faults += 1
            self._spell = [self.random.choice(["quota", "shortage", "shortage"])] * 4
        elif not self._spell and self.strikes(0.12):
            self.faults += 1
            self._spell = [self.random.choice(["throttled", "error"])] * self.random.choice([1, 4])
        if self._spell and (step == "create" or self._spell[0] in ("throttled", "error")):
            return self._spell.pop()
        self._spell = []
        return None

    async def play(self):
        try:
            await self._play()
        finally:
            await self._close_providers()

    async def _close_providers(self):
        while self.opened:
            await self.opened.pop().close()

    async def _play(self):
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
            held = any(provider.held() for provider in self.providers.values())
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
                await self._close_providers()
                self.cloud.restart()
                self._start_drivers()
            self.above_limit |= len(provider.held()) > provider.max
            assert not self.above_limit, "a pool is above its limit"
            recorded = {machine.id for machine in self.cloud.machines()}
            assert set(provider.held()) <= recorded, "an instance has no record"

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


def weather(seed, account=None, folder=None):
    """Plays one seed to its end, and returns the storm."""
    storm = Storm(seed, account, folder)
    clock = SimpleNamespace(
        time_ns=lambda: storm.cloud.now, monotonic=lambda: storm.cloud.now / SECOND
    )

    def unexpected(*_, exc_info):
        raise exc_info

    # Each driver is given its provider in place of a context.
    with (
        patch.multiple(driver, time=clock, open_provider=lambda spec, each: each.open(spec)),
        patch.object(driver.log, "error", unexpected),
        patch("tidelane.pools.cloud.provider.time", clock),
        ExitStack() as stack,
    ):
        if account:
            stack.enter_context(in_process(account))
            stack.enter_context(patch.object(account, "fault", storm.fault))
        try:
            asyncio.run(storm.play())
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return storm
