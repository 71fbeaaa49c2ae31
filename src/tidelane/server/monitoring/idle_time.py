"""What the GPUs of a sample did, in the terms from which `accounting.loss` finds the causes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil

from tidelane.accounting.loss import GpuTime, wanted_and_reserved
from tidelane.core.queries import ClusterState, NodeInfo, is_paused_by_requests, ready_replicas
from tidelane.model.records import Allocation
from tidelane.model.states import STAGE_RESOURCES, Stage
from tidelane.model.units import WHOLE_GPU
from tidelane.server.monitoring.gpu_sampler import GpuSample, NodeUse

Card = tuple[str, int]
_REPLICAS_IN_A_SLICE = 64


@dataclass(slots=True)
class ServiceUse:
    """In GPUs, but for `load`."""

    load: float = 0
    """The requests in hand, in replicas."""
    ready: float = 0
    """Held by its ready replicas. Those that share a GPU divide it."""
    occupied: float = 0
    """Held by any of its replicas, less what jobs did there."""
    served: float = 0
    rounding: float = 0
    headroom: float = 0


class IdleTime:
    """Goes over one sample. It looks closer only at replicas, and at work that is not working."""

    def __init__(self, sample: GpuSample, working: Callable[[Allocation], float]) -> None:
        self.services: dict[str, ServiceUse] = {}
        self._sample, self._working = sample, working
        self._gpus = dict.fromkeys(("starting", "copying", "workless"), 0.0)
        self._not_training = self._reserved = 0.0
        self._wanted = False

    def walk(self, state: ClusterState) -> Iterator[None]:
        """Yields wherever it may be interrupted."""
        self._wanted, reserved_nodes = wanted_and_reserved(state)
        stalled: dict[str, bool] = {}
        for name, use in self._sample.by_node.items():
            if info := state.node_infos.get(name):
                self._visit(state, info, use, stalled)
                self._reserved += use.idle * (name in reserved_nodes)
                yield
        yield from self._walk_replicas(state)

    def over(self, seconds: float) -> GpuTime:
        use, services = self._sample.use, self.services.values()
        gpus = self._gpus | {
            "capacity": use.total - use.down,
            "held": use.serving + use.training + use.held,
            "served": sum(service.served for service in services),
            "trained": use.training - self._not_training,
            "rounding": sum(service.rounding for service in services),
            "reserved": self._reserved,
            "unwanted": 0 if self._wanted else use.idle - self._reserved,
        }
        return GpuTime(**{name: amount * seconds for name, amount in gpus.items()})

    def _visit(
        self, state: ClusterState, info: NodeInfo, use: NodeUse, stalled: dict[str, bool]
    ) -> None:
        stages: dict[int, set[Stage]] = {}
        for member in info.allocations.values():
            if member.stage is not Stage.RUNNING:
                for index in member.devices if STAGE_RESOURCES[member.stage].now.compute else ():
                    stages.setdefault(index, set()).add(member.stage)
            elif member.workload not in state.services:
                if member.size > 1 and member.workload not in stalled:
                    stalled[member.workload] = _waits_for_a_member(state, member.workload)
                if stalled.get(member.workload):
                    self._count_job("copying", info, use, member)
                elif _leaves_its_gpus_unused(state, member):
                    self._count_job("workless", info, use, member)
        for index, found in stages.items():
            running = (m for m in info.allocations.values() if m.stage is Stage.RUNNING)
            working = sum(_share(info, member) for member in running if index in member.devices)
            self._gpus[_cause_of(found)] += max(use.booked(index) - working, 0)

    def _count_job(self, cause: str, info: NodeInfo, use: NodeUse, member: Allocation) -> None:
        gpus = sum(min(_share(info, member), use.trained(index)) for index in member.devices)
        self._gpus[cause] += gpus
        self._not_training += gpus

    def _walk_replicas(self, state: ClusterState) -> Iterator[None]:
        """All that is unused on a GPU with a needed replica is rounding, whoever else is there."""
        loads = _reported_loads(state)
        needed_cards: set[Card] = set()
        parts: dict[str, list[tuple[Card, float]]] = defaultdict(list)
        for id_ in list(state.services):
            if id_ not in state.services:
                continue
            use = self.services[id_] = ServiceUse()
            members, ready = state.members(id_), ready_replicas(state, id_)
            # Without reports, its requests may come by a route of its own.
            use.load = loads[id_] if id_ in loads else sum(map(self._working, ready))
            use.served = min(use.load, len(ready)) * _gpus_each(state, ready)
            ready.sort(key=self._is_beside_a_job)  # A gateway fills those last.
            needed = {replica.rank for replica in ready[: ceil(use.load - 1e-9)]}
            serving = {replica.rank for replica in ready}
            for number, member in enumerate(members):
                for card, part in self._parts_of(state, member, use):
                    if member.rank in serving:
                        parts[id_].append((card, part))
                    if member.rank in needed:
                        needed_cards.add(card)
                if not number % _REPLICAS_IN_A_SLICE:
                    yield
        for id_, held in parts.items():
            use = self.services[id_]
            use.rounding = sum(part for card, part in held if card in needed_cards) - use.served
            use.headroom = sum(part for card, part in held if card not in needed_cards)
            yield

    def _parts_of(
        self, state: ClusterState, replica: Allocation, service: ServiceUse
    ) -> Iterator[tuple[Card, float]]:
        """Its part of what jobs leave of each of its GPUs."""
        info, use = state.node_infos.get(replica.node), self._sample.by_node.get(replica.node)
        if info and use and STAGE_RESOURCES[replica.stage].now.compute:
            for index in replica.devices:
                share = _share(info, replica)
                replicas = max(use.replicas[index], share)
                part = share / replicas * min(replicas, 1 - use.trained(index))
                if replica.stage is Stage.RUNNING:
                    service.ready += share / max(replicas, 1)
                service.occupied += part
                yield (replica.node, index), part

    def _is_beside_a_job(self, replica: Allocation) -> bool:
        use = self._sample.by_node.get(replica.node)
        return use is not None and any(use.jobs[index] for index in replica.devices)


def _share(info: NodeInfo, member: Allocation) -> float:
    card_mib = info.node.hardware.devices[member.devices[0]].memory_mib
    return member.shape.share_of(card_mib)[0] / WHOLE_GPU


def _gpus_each(state: ClusterState, ready: list[Allocation]) -> float:
    if not (ready and (first := ready[0]).devices):
        return 0
    return _share(state.node_infos[first.node], first) * len(first.devices) * first.size


def _cause_of(stages: set[Stage]) -> str:
    if Stage.STARTING in stages:
        return "starting"
    return "workless" if stages == {Stage.USER_PAUSED} else "copying"


def _waits_for_a_member(state: ClusterState, job: str) -> bool:
    running = sum(member.stage is Stage.RUNNING for member in state.members(job))
    return running < state.workloads[job].spec.nodes.min


def _leaves_its_gpus_unused(state: ClusterState, job: Allocation) -> bool:
    load = state.loads.get(job.id)
    if load is None or load.gpu_milli is None or load.busy:
        return False
    return not is_paused_by_requests(state, job)


def _reported_loads(state: ClusterState) -> dict[str, float]:
    requests: dict[str, float] = defaultdict(float)
    for reports in state.demand.by_source.values():
        for id_, (_, mean) in reports.items():
            requests[id_] += mean
    services = (state.workloads[id_] for id_ in requests if id_ in state.services)
    return {each.id: requests[each.id] / each.service.concurrency for each in services}
