"""A pool as a Mesos framework. Each node is a task, whose id is the node's name.

Its offers are suppressed except while a request waits, so it keeps nothing from other frameworks.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from tidelane.model.errors import TidelaneError
from tidelane.model.fleet import Instance, InstanceState, Inventory, Machine, Offer
from tidelane.model.specs.pool_mesos import MesosPoolSpec
from tidelane.model.units import SECOND, counted
from tidelane.pools.mesos import tasks
from tidelane.pools.mesos.master import Json, Master, Rejected
from tidelane.pools.mesos.offers import Slot, slots_in, why_none_fits
from tidelane.pools.mesos.subscription import FrameworkRemoved, Subscription, task_reference
from tidelane.pools.provider import Declined, ProviderContext

FAILOVER_TIMEOUT_S = 7 * 24 * 3600
"""How long Mesos keeps the tasks of a server that is away."""
RECONCILE_EVERY_S = 60.0
MEASURE_EVERY_S = 60.0


class Framework:
    settle_s = 60.0
    list_every_s = 10.0

    def __init__(self, spec: MesosPoolSpec, context: ProviderContext) -> None:
        self._spec, self._context, self._master = spec, context, Master(spec)
        self._name = f"tidelane-{spec.name}-{context.cluster}"
        self._subscription: Subscription | None = None
        self._removed_ids: set[str] = set()
        self._statuses: dict[str, Json] = {}
        """The latest of each task."""
        self._waiting = 0
        self._switching = asyncio.Lock()
        self._trouble = ""
        self._reconcile_s = self._measure_s = 0.0

    async def list_instances(self, machines: Sequence[Machine]) -> Inventory:
        subscription = await self._caught_up(machines)
        if time.monotonic() >= self._measure_s:
            agents = (await self._master.ask("GET_AGENTS")).get("agents", ())
            self._trouble = why_none_fits(agents, self._spec)
            self._measure_s = time.monotonic() + MEASURE_EVERY_S
        instances = {
            m.id: Instance(m.id, InstanceState.UNKNOWN)
            for m in machines
            if m.id not in self._statuses
        }
        recorded = {machine.id for machine in machines}
        for task, status in list(self._statuses.items()):
            if status["state"] == "TASK_UNKNOWN":
                del self._statuses[task]  # Its launch may still be on the way, so ask again.
            elif task in recorded or tasks.state_of(status) is not InstanceState.GONE:
                instances[task] = tasks.instance_of(status, subscription.framework_id)
            else:
                del self._statuses[task]
        # A task that was killed says nothing of other agents, so the pool need not back off.
        offer = Offer("task", queues=True)
        return Inventory(() if self._trouble else (offer,), (*instances.values(),), self._trouble)

    async def request(self, machines: Sequence[Machine]) -> None:
        subscription = self._subscription
        assert subscription
        async with self._taking_offers(subscription):
            slots = await self._await_slots(subscription, len(machines))
            launches: dict[str, list[Json]] = defaultdict(list)
            offers: dict[str, list[Json]] = {}
            for machine, slot in zip(machines, slots, strict=True):
                ticket, agent = (
                    self._context.ticket(machine.id),
                    slot.offers[0]["agent_id"]["value"],
                )
                launches[agent].append(tasks.task_info(self._spec, machine.id, slot, ticket))
                offers[agent] = [offer["id"] for offer in slot.offers]
            for id_ in (id_ for ids in offers.values() for id_ in ids):
                del subscription.offers[id_["value"]]
            for done, (agent, infos) in enumerate(launches.items()):
                try:
                    await subscription.call(
                        "ACCEPT",
                        offer_ids=offers[agent],
                        operations=[{"type": "LAUNCH", "launch": {"task_infos": infos}}],
                        filters={"refuse_seconds": 0},  # Another request may fit in the rest.
                    )
                except Rejected as refusal:
                    raise refusal if done else Declined(str(refusal)) from None

    async def terminate(self, machines: Sequence[Machine]) -> None:
        assert self._subscription
        for machine in machines:
            await self._subscription.call("KILL", **task_reference(machine.id, _agent(machine)))

    async def close(self) -> None:
        if self._subscription:
            await self._subscription.close()
        await self._master.close()

    async def _caught_up(self, machines: Sequence[Machine]) -> Subscription:
        if self._subscription and not self._subscription.failure:
            with suppress(TidelaneError):  # A change of leader may show only now.
                await self._reconcile(self._subscription, machines)
                return self._subscription
        await self._reconcile(fresh := await self._subscribe(machines), machines)
        return fresh

    async def _subscribe(self, machines: Sequence[Machine]) -> Subscription:
        id_ = await self._framework_id(machines)
        spec, known = self._spec, {"value": id_}
        capabilities = ["MULTI_ROLE", "PARTITION_AWARE", "TASK_KILLING_STATE"]
        capabilities += ["GPU_RESOURCES"] if spec.gpu else []
        info = {
            "name": self._name,
            "user": spec.user,
            "roles": [spec.role],
            "checkpoint": True,  # Its tasks outlive a restart of their Mesos agent.
            "failover_timeout": FAILOVER_TIMEOUT_S,
            "webui_url": self._context.url,
            "capabilities": [{"type": each} for each in capabilities],
            **({"principal": spec.principal} if spec.principal else {}),
            **({"id": known} if id_ else {}),
        }
        call = {
            "type": "SUBSCRIBE",
            "subscribe": {"framework_info": info, "suppressed_roles": [spec.role]},
            **({"framework_id": known} if id_ else {}),
        }
        fresh = Subscription(self._master, await self._master.subscribe(call), self._on_update)
        try:
            await fresh.until(lambda: fresh.framework_id)
        except BaseException as error:
            await fresh.close()
            if not (id_ and isinstance(error, FrameworkRemoved)):
                raise
            self._removed_ids.add(id_)
            return await self._subscribe(machines)
        self._subscription, self._reconcile_s, self._measure_s = fresh, 0, 0
        return fresh

    async def _framework_id(self, machines: Sequence[Machine]) -> str:
        """Mesos chooses the id. It is in the records, or else found by the framework's name."""
        ids = [self._subscription.framework_id] if self._subscription else []
        ids += [machine.handle.partition("/")[0] for machine in machines if machine.handle]
        if known := [id_ for id_ in ids if id_ not in self._removed_ids]:
            return known[0]
        recovering = (await self._master.ask("GET_AGENTS")).get("recovered_agents")
        for framework in (await self._master.ask("GET_FRAMEWORKS")).get("frameworks", ()):
            info = framework["framework_info"]
            if info["name"] == self._name and info["id"]["value"] not in self._removed_ids:
                return str(info["id"]["value"])
        if recovering:  # A new leader learns of a framework from the agents that run its tasks.
            raise TidelaneError("Mesos has a new leader, which is still waiting for its agents")
        return ""

    async def _reconcile(self, subscription: Subscription, machines: Sequence[Machine]) -> None:
        """Even with nothing to ask, its answer shows that no update is still on the way."""
        if due := time.monotonic() >= self._reconcile_s:
            self._statuses = {
                task: status
                for task, status in self._statuses.items()
                if tasks.state_of(status) is InstanceState.GONE
            }
        doubtful = {m.id: _agent(m) for m in machines if m.id not in self._statuses}
        await subscription.reconcile(doubtful, every=due)
        if due:
            self._reconcile_s = time.monotonic() + RECONCILE_EVERY_S

    def _on_update(self, status: Json) -> None:
        last = self._statuses.get(task := status["task_id"]["value"])
        if not tasks.is_reconciled(status):
            self._context.wake()
        elif last and tasks.state_of(last) is InstanceState.GONE:
            return  # That one tells why.
        self._statuses[task] = status

    @asynccontextmanager
    async def _taking_offers(self, subscription: Subscription) -> AsyncIterator[None]:
        self._waiting += 1
        try:
            await self._switch_offers(subscription)
            yield
        finally:
            self._waiting -= 1
            await self._switch_offers(subscription)

    async def _switch_offers(self, subscription: Subscription) -> None:
        """If a call fails, so does the subscription, and the next one begins suppressed."""
        async with self._switching:
            if subscription.wants_offers != (wanted := self._waiting > 0):
                subscription.wants_offers = wanted
                subscription.decline(subscription.offers.values())
                with suppress(TidelaneError):
                    kind = "REVIVE" if wanted else "SUPPRESS"
                    await subscription.call(kind, roles=[self._spec.role])

    async def _await_slots(self, subscription: Subscription, count: int) -> list[Slot]:
        slots: list[Slot] = []

        def suffice() -> bool:
            slots[:] = slots_in(subscription.offers.values(), self._spec, time.time_ns())
            useful = {offer["id"]["value"] for slot in slots for offer in slot.offers}
            subscription.decline(o for id_, o in subscription.offers.items() if id_ not in useful)
            return len(slots) >= count

        try:
            async with asyncio.timeout(self._spec.offer_wait / SECOND):
                await subscription.until(suffice)
        except TimeoutError:
            raise Declined(
                f"Mesos has no capacity for {counted(count, 'node')}: "
                f"its offers to the role {self._spec.role} had room for {len(slots)}"
            ) from None
        except TidelaneError as error:
            raise Declined(str(error)) from None
        return slots[:count]


def _agent(machine: Machine) -> str:
    return machine.handle.partition("/")[2]
