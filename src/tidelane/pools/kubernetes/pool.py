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
from tidelane.model.records import Node
from tidelane.model.specs.pool import PoolSpec
from tidelane.pools.kubernetes import marks
from tidelane.pools.kubernetes.access import find_access
from tidelane.pools.kubernetes.api import CALL_TIMEOUT_S, Api, ApiError
from tidelane.pools.kubernetes.facts import hardware_of
from tidelane.pools.kubernetes.holders import Holders
from tidelane.pools.kubernetes.intake import Intake
from tidelane.pools.kubernetes.joining import identify
from tidelane.pools.kubernetes.objects import Pod
from tidelane.pools.kubernetes.reasons import Reasons
from tidelane.pools.kubernetes.steward import Steward
from tidelane.pools.kubernetes.view import HOLDER_TEMPLATE, WORK_TEMPLATE, View
from tidelane.pools.provider import Declined, Site

REST_PER_NODE_S = 1e-4
"""A survey looks at every node, so in a large cluster surveys are further apart."""


class KubernetesPool:
    settle_s = 2 * CALL_TIMEOUT_S
    survey_every_s = 10.0

    def __init__(self, spec: PoolSpec, site: Site) -> None:
        assert site.scheduler
        self._spec, self._wake, self._scheduler = spec, site.wake, site.scheduler
        self._api = api = Api(find_access(spec.kubeconfig, spec.context))
        self._view = view = View(api, spec.name, spec.namespace, spec.node_prefix)
        self._holders = Holders(api, view)
        self._reasons = Reasons(api)
        self._steward = Steward(api, view, site.scheduler, self._reasons)
        self._intake = Intake(api, view, site.scheduler, self._steward, self._reasons)
        self._left: dict[str, Hardware] = {}
        view.on_node, view.on_pod = self._node_changed, self._pod_changed
        site.scheduler.hosts[spec.name] = self
        following = (mirror.follow() for mirror in view.mirrors)
        self._task = asyncio.create_task(race(*following, self._run_work()))

    async def survey(self, machines: Sequence[Machine]) -> Inventory:
        view = self._view
        await asyncio.sleep(len(view.offered) * REST_PER_NODE_S)
        await self._check()
        by_name = {machine.id: machine for machine in machines}
        names, trouble = sorted(by_name.keys() | view.holders.groups.keys()), ""
        for name in names:
            try:
                await self._holders.upkeep(name, by_name.get(name))
            except ApiError as error:
                trouble = f"cannot keep a holder on {name}: {error}"
                break
        for node in self._scheduler.state.nodes.values():
            if node.pool == view.pool:
                self._describe(node, by_name.get(node.id))
        loans = (self._holders.loan(name, by_name.get(name)) for name in names)
        if not (offers := self._offers()):
            trouble = f"no ready node labelled {marks.POOL}={view.pool} has all its GPUs free"
        return Inventory(offers, tuple(filter(None, loans)), trouble)

    async def request(self, machines: Sequence[Machine]) -> None:
        if gone := [machine.id for machine in machines if machine.id not in self._view.nodes]:
            raise Declined(f"{gone[0]} was deleted from Kubernetes")
        for machine in machines:
            try:
                await self._holders.create(machine.id)
            except ApiError as error:
                if error.passing or machine is not machines[0]:
                    raise
                raise Declined(f"Kubernetes refused a holder pod: {error}") from None

    async def give_back(self, machines: Sequence[Machine]) -> None:
        for machine in machines:
            await self._holders.release(machine.id)

    async def close(self) -> None:
        self._scheduler.hosts.pop(self._spec.name, None)
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        await self._api.close()

    def committed(self, decision: Decision) -> None:
        self._steward.committed(decision)
        self._intake.committed(decision)

    def left_of(self, node: str) -> Hardware | None:
        view = self._view
        if node not in self._left and node in view.nodes and view.pods.listed.is_set():
            left = hardware_of(view.nodes[node], view.strangers[node])
            labels = dict(left.labels) | self._spec.labels
            self._left[node] = replace(left, labels=tuple(sorted(labels.items())))
        return self._left.get(node)

    async def vouch(self, credential: str) -> Identity:
        return await identify(self._api, self._view, self._scheduler.state, credential)

    async def _run_work(self) -> None:
        for mirror in self._view.mirrors:
            await mirror.listed.wait()
        await race(self._steward.run(), self._intake.run(), self._reasons.run())

    async def _check(self) -> None:
        view = self._view
        while not (view.fault or all(mirror.listed.is_set() for mirror in view.mirrors)):
            await asyncio.sleep(0.01)
        if self._task.done():
            self._task.result()
        if view.fault:
            raise TidelaneError(view.fault)
        if not view.templates.keys() >= {HOLDER_TEMPLATE, WORK_TEMPLATE}:
            raise TidelaneError(
                f"the namespace {view.namespace} lacks Tidelane's pod templates. Install the Helm "
                'chart in this cluster, or set "namespace" to its workNamespace.'
            )

    def _offers(self) -> tuple[Offer, ...]:
        view, joined = self._view, self._scheduler.state.nodes
        kinds: dict[Hardware, list[str]] = defaultdict(list)
        for name in sorted(view.usable()):
            left = self.left_of(name) or Hardware()
            if not left.devices and name in joined:
                found = joined[name].found.devices
                left = replace(left, devices=tuple(Device(d.model, d.memory_mib) for d in found))
            kinds[left].append(name)
        return tuple(
            Offer(f"{zlib.crc32(msgspec.msgpack.encode(kind)):08x}", kind, nodes=tuple(names))
            for kind, names in kinds.items()
        )

    def _describe(self, node: Node, machine: Machine | None) -> None:
        if not (left := self.left_of(node.id)):
            return
        obstacle = ""
        if machine and machine.stage is MachineStage.JOINED:
            unheld = "" if self._view.is_held(node.id) else "its holder pod is gone"
            obstacle = self._view.why_closed(self._view.nodes[node.id]) or unheld
        if held_back(node, obstacle) != node or within(node.found, left) != node.found:
            self._scheduler.post(NodeDescribed(node.id, left, obstacle))

    def _node_changed(self, name: str) -> None:
        if self._left.pop(name, None) or name in self._view.offered or self._view.holders[name]:
            self._steward.node_changed(name)
            self._wake()

    def _pod_changed(self, pod: Pod) -> None:
        self._steward.pod_changed(pod)
        self._intake.pod_changed(pod)
