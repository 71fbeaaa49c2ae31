"""The provider: which nodes could be borrowed, which are held, and what is left of each."""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from tidelane.host.daemon import race
from tidelane.model.changes import Decision
from tidelane.model.errors import TidelaneError
from tidelane.model.fleet import Inventory, Machine, MachineStage, Offer
from tidelane.model.hardware import Device, Hardware
from tidelane.model.hosting import NodeDescribed, held_back, within
from tidelane.model.identity import Identity
from tidelane.model.protocol import Intercepted, Peers
from tidelane.model.records import Allocation, Node
from tidelane.model.specs.pool_kubernetes import KubernetesPoolSpec
from tidelane.pools.hosting import Caller
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.api import CALL_TIMEOUT_S, Api, ApiError
from tidelane.pools.kubernetes.client.kubeconfig import load_rest_config
from tidelane.pools.kubernetes.client.objects import Pod
from tidelane.pools.kubernetes.controller.cache import HOLDER_TEMPLATE, WORK_TEMPLATE, ClusterCache
from tidelane.pools.kubernetes.controller.events import PendingEvents
from tidelane.pools.kubernetes.controller.gated_pods import GatedPods
from tidelane.pools.kubernetes.controller.gpu_holders import GpuHolders
from tidelane.pools.kubernetes.controller.holders import NodeHolders
from tidelane.pools.kubernetes.controller.node_capacity import hardware_of
from tidelane.pools.kubernetes.controller.node_rules import NodeRules
from tidelane.pools.kubernetes.controller.passthrough import devices_on
from tidelane.pools.kubernetes.controller.placeholders import Placeholders
from tidelane.pools.kubernetes.controller.pod_reconciler import PodReconciler
from tidelane.pools.kubernetes.controller.pod_streams import forward_to, pod_of, run_in
from tidelane.pools.kubernetes.controller.seats import SeatNotes
from tidelane.pools.kubernetes.controller.serving_pods import ServingPods
from tidelane.pools.kubernetes.token_exchange import identify
from tidelane.pools.provider import Declined, ProviderContext

DELAY_PER_NODE_S = 1e-4
"""An inventory looks at every node, so in a large cluster they are further apart."""


class KubernetesPool:
    settle_s = 2 * CALL_TIMEOUT_S
    list_every_s = 10.0

    def __init__(self, spec: KubernetesPoolSpec, context: ProviderContext) -> None:
        assert context.scheduler
        self._spec, self._wake, self._scheduler = spec, context.wake, context.scheduler
        self._api = api = Api(load_rest_config(spec.kubeconfig, spec.context))
        self._cache = cache = ClusterCache(
            api, spec.name, spec.namespace, spec.node_prefix, spec.passthrough_gpus
        )
        self._node_holders = NodeHolders(api, cache)
        self._gpu_holders = GpuHolders(api, cache, context.scheduler, spec)
        self._placeholders = Placeholders(api, cache, context.scheduler, spec)
        self._rules = rules = NodeRules(api, cache, context.scheduler)
        self._events = PendingEvents(api)
        self._reconciler = PodReconciler(
            api, cache, context.scheduler, self._events, self._is_held, rules
        )
        self._gated_pods = GatedPods(
            api, cache, context.scheduler, self._reconciler, self._events, rules
        )
        self._serving_pods = ServingPods(cache, context.scheduler)
        self._seat_notes = SeatNotes(api, cache)
        self._left: dict[str, Hardware] = {}
        cache.on_node, cache.on_pod = self._node_changed, self._pod_changed
        context.scheduler.hosts[spec.name] = self
        following = (informer.follow() for informer in cache.informers)
        self._task = asyncio.create_task(race(*following, self._run_work()))

    async def list_instances(self, machines: Sequence[Machine]) -> Inventory:
        cache = self._cache
        await asyncio.sleep(len(cache.offered) * DELAY_PER_NODE_S)
        await self._check()
        by_name = {m.id: m for m in machines if m.standing or m.id in cache.nodes}
        awaited = await self._placeholders.reconcile(
            {m.id: m for m in machines if m.id not in by_name}
        )
        names, trouble = sorted(by_name.keys() | cache.holders.groups.keys()), ""
        for name in self._whole(names):
            try:
                await self._node_holders.reconcile(name, by_name.get(name))
            except ApiError as error:
                trouble = f"cannot keep a holder on {name}: {error}"
                break
        for node in self._scheduler.state.nodes.values():
            if node.pool == cache.pool:
                self._describe(node, by_name.get(node.id))
        holders = self._gpu_holders if cache.borrows_single_gpus else self._node_holders
        instances = (holders.instance(name, by_name.get(name)) for name in names)
        if not (offers := self._offers()):
            trouble = self._why_no_offers()
        offers += tuple(self._placeholders.offers())
        return Inventory(offers, (*filter(None, instances), *awaited), trouble)

    async def request(self, machines: Sequence[Machine]) -> None:
        if not machines[0].standing:
            for machine in machines:
                await self._placeholders.create(machine)
            return
        if gone := [machine.id for machine in machines if machine.id not in self._cache.nodes]:
            raise Declined(f"{gone[0]} was deleted from Kubernetes")
        for name in self._whole([machine.id for machine in machines]):
            try:
                await self._node_holders.create(name)
            except ApiError as error:
                if error.retryable or name != machines[0].id:
                    raise
                raise Declined(f"Kubernetes refused a holder pod: {error}") from None

    async def terminate(self, machines: Sequence[Machine]) -> None:
        for name in self._whole([machine.id for machine in machines]):
            await self._node_holders.release(name)

    async def close(self) -> None:
        self._scheduler.hosts.pop(self._spec.name, None)
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        await self._api.close()

    def committed(self, decision: Decision) -> None:
        self._gpu_holders.committed(decision)
        self._rules.committed(decision)
        self._reconciler.committed(decision)
        self._gated_pods.committed(decision)
        self._serving_pods.committed(decision)

    def intercepted(self, node: str, message: Intercepted) -> Peers:
        return self._serving_pods.intercepted(node, message)

    def left_of(self, node: str) -> Hardware | None:
        cache = self._cache
        if node not in self._left and node in cache.nodes and cache.pods.listed.is_set():
            left = hardware_of(cache.nodes[node], cache.foreign_pods[node])
            labels = dict(left.labels) | self._spec.labels
            self._left[node] = replace(left, labels=tuple(sorted(labels.items())))
        if node in self._left and node in cache.passthrough:
            return self._with_passthrough(node, self._left[node])
        return self._left.get(node)

    async def vouch(self, credential: str) -> Identity:
        return await identify(self._api, self._cache, self._scheduler.state, credential)

    async def attach(self, allocation: Allocation, port: int | None, caller: Caller) -> None:
        api, pod = self._api, pod_of(self._cache, allocation)
        await (run_in(api, pod, caller) if port is None else forward_to(api, pod, port, caller))

    def _with_passthrough(self, name: str, left: Hardware) -> Hardware:
        cache, info = self._cache, self._scheduler.state.node_infos.get(name)
        node, known = cache.nodes[name], info.node.hardware.devices if info else ()
        booked = {i for each in info.allocations.values() for i in each.devices} if info else set()
        passed = devices_on(node, cache.passthrough[name], cache.foreign_pods[name], known, booked)
        return replace(left, devices=(*(left.devices if node.gpus else ()), *passed))

    async def _run_work(self) -> None:
        for informer in self._cache.informers:
            await informer.listed.wait()
        await race(
            self._gpu_holders.run(),
            self._rules.run(),
            self._reconciler.run(),
            self._gated_pods.run(),
            self._events.run(),
            self._seat_notes.run(),
        )

    async def _check(self) -> None:
        cache = self._cache
        while not (cache.fault or all(informer.listed.is_set() for informer in cache.informers)):
            await asyncio.sleep(0.01)
        if self._task.done():
            self._task.result()
        if cache.fault:
            raise TidelaneError(cache.fault)
        if not cache.templates.keys() >= {HOLDER_TEMPLATE, WORK_TEMPLATE}:
            raise TidelaneError(
                f"the namespace {cache.namespace} lacks Tidelane's pod templates. Install the Helm "
                'chart in this cluster, or set "namespace" to its workNamespace.'
            )

    def _whole(self, names: list[str]) -> list[str]:
        """Those that are borrowed whole. Holders of single GPUs follow the work by themselves."""
        return [] if self._cache.borrows_single_gpus else names

    def _is_held(self, member: Allocation) -> bool:
        if self._cache.borrows_single_gpus:
            return self._gpu_holders.holds(member)
        return self._cache.is_held(member.node)

    def _why_no_offers(self) -> str:
        cache = self._cache
        free = "a GPU" if cache.borrows_single_gpus else "all its GPUs"
        trouble = f"no ready node labelled {label_keys.POOL}={cache.pool} has {free} free"
        for name, node in cache.offered.items():
            if obstacle := cache.why_closed(node):
                return f"{trouble} ({name} is {obstacle})"
            if pod := cache.foreign_gpu_pod(name):
                return f"{trouble} ({name} runs the pod {pod.metadata.namespace}/{pod.name})"
        return trouble

    def _offers(self) -> tuple[Offer, ...]:
        cache, joined = self._cache, self._scheduler.state.nodes
        kinds: dict[tuple[Hardware, int], list[str]] = defaultdict(list)
        for name in sorted(cache.usable()):
            left = self.left_of(name) or Hardware()
            devices = left.devices
            if name in joined and all(device.passthrough for device in devices):
                devices = within(joined[name].found, left).devices
            left = replace(left, devices=tuple(Device(d.model, d.memory_mib) for d in devices))
            # Nodes of one kind must be equally good, since any one of them is tried for all.
            kinds[left, cache.free_gpus(name)].append(name)
        return tuple(
            Offer(f"{zlib.crc32(msgspec.msgpack.encode(kind)):08x}", kind[0], nodes=tuple(names))
            for kind, names in sorted(kinds.items(), key=lambda item: item[0][1])
        )

    def _describe(self, node: Node, machine: Machine | None) -> None:
        if not (left := self.left_of(node.id)):
            return
        obstacle = ""
        if machine and machine.stage is MachineStage.JOINED:
            held = self._cache.borrows_single_gpus or self._cache.is_held(node.id)
            unheld = "" if held else "its holder pod is gone"
            obstacle = self._cache.why_closed(self._cache.nodes[node.id]) or unheld
        if held_back(node, obstacle) != node or within(node.found, left) != node.found:
            self._scheduler.post(NodeDescribed(node.id, left, obstacle))

    def _node_changed(self, name: str) -> None:
        self._gpu_holders.changed(name)
        if self._left.pop(name, None) or name in self._cache.offered or self._cache.holders[name]:
            self._reconciler.node_changed(name)
            self._wake()

    def _pod_changed(self, pod: Pod) -> None:
        self._gpu_holders.pod_changed(pod)
        self._rules.pod_changed(pod)
        self._reconciler.pod_changed(pod)
        self._gated_pods.pod_changed(pod)
        self._seat_notes.pod_changed(pod)
