"""The tree of queues, and what each holds."""

from collections import Counter
from math import exp, log

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import accepts
from tidelane.model.records import Allocation, Declaration, Record, Usage, Workload
from tidelane.model.specs.queue import ANY_MODEL, QueueSpec
from tidelane.model.states import STAGE_RESOURCES
from tidelane.model.units import DAY, NEVER

HALF_LIFE_NS = DAY
"""How fast past use stops counting against a queue."""


class QuotaAccount:
    """A queue's milli-GPUs of one model, or of all. Like a node's room, they are counted twice."""

    __slots__ = ("guarantee", "limit", "model", "now", "online", "planned", "promised", "queue")

    def __init__(self, queue: str, model: str, guarantee: int, limit: int) -> None:
        self.queue, self.model, self.guarantee, self.limit = queue, model, guarantee, limit
        self.now = self.planned = 0
        self.promised = 0
        """The part of `planned` that is not held yet."""
        self.online = 0
        """The part of `planned` that is online work."""

    def against_guarantee(self, online: bool) -> int:
        """Online work contends as if there were no offline work, which it can displace at will.

        Otherwise evicting a queue's job would make its service owed, and two would take turns.
        """
        return self.online if online else self.planned

    def covers(self, model: str) -> bool:
        return self.model == ANY_MODEL or accepts((self.model,), model)


class Queue:
    def __init__(self, spec: QueueSpec, guarantee: dict[str, int], past: Usage) -> None:
        self.name, self.spec, self.past = spec.name, spec, past
        self.path: list[Queue] = []
        """From the top of the tree down to itself."""
        self.accounts = [
            QuotaAccount(spec.name, model, guarantee.get(model, 0), spec.limit.get(model, NEVER))
            for model in dict.fromkeys((ANY_MODEL, *guarantee, *spec.limit))
        ]
        self.gpus = self.accounts[0]
        self.cpu_milli = self.memory_mib = 0
        self.limited = False
        """Whether a limit applies to it, its own or one above."""
        self._charged: dict[str, list[QuotaAccount]] = {}

    def charged_for(self, model: str) -> list[QuotaAccount]:
        """Every account that a GPU of this model counts in."""
        if model not in self._charged:
            self._charged[model] = [a for q in self.path for a in q.accounts if a.covers(model)]
        return self._charged[model]

    def age(self, now_ns: int) -> Usage:
        """Move the average of past use toward the present use."""
        past = self.past
        if now_ns > past.at_ns:
            kept = exp(-log(2) * (now_ns - past.at_ns) / HALF_LIFE_NS)
            past = self.past = Usage(
                past.id,
                now_ns,
                kept * past.gpu_milli + (1 - kept) * self.gpus.planned,
                kept * past.cpu_milli + (1 - kept) * self.cpu_milli,
                kept * past.memory_mib + (1 - kept) * self.memory_mib,
            )
        return past


class QueueTree:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._by_name: dict[str, Queue] = {}
        self._booked: dict[str, tuple[Queue, bool, str, int]] = {}
        self._stale = True
        self._guarantees = self._limits = False
        state.watchers.append(self._watch)

    def __getitem__(self, name: str) -> Queue:
        if self._stale:
            self._rebuild()
        # The queue of finished work may have been deleted.
        return self._by_name.get(name) or self._by_name["default"]

    def all(self) -> list[Queue]:
        if self._stale:
            self._rebuild()
        return list(self._by_name.values())

    @property
    def have_guarantees(self) -> bool:
        if self._stale:
            self._rebuild()
        return self._guarantees

    @property
    def bind_anyone(self) -> bool:
        """Whether any queue has a guarantee or a limit."""
        return self.have_guarantees or self._limits

    def _watch(self, before: Record | None, after: Record | None) -> None:
        record = after or before
        if type(record) is Allocation:
            if not self._stale:
                self._swap(before, after)  # type: ignore[arg-type]
        elif type(record) is Declaration:
            self._stale |= isinstance(record.spec, QueueSpec)
        elif type(before) is Workload and type(after) is Workload and before.spec is not after.spec:
            self._stale |= before.spec.queue != after.spec.queue
            self._stale |= before.spec.tier != after.spec.tier

    def _swap(self, before: Allocation | None, after: Allocation | None) -> None:
        if (
            before
            and after
            and STAGE_RESOURCES[before.stage][:2] == STAGE_RESOURCES[after.stage][:2]
        ):
            return
        if before:
            self._book(before, *self._booked.pop(before.id), -1)
        if after:
            spec = self._state.workloads[after.workload].spec
            booking = self[spec.queue], spec.tier == "online", *gpus_of(self._state, after)
            self._booked[after.id] = booking
            self._book(after, *booking, 1)

    def _book(
        self, allocation: Allocation, leaf: Queue, online: bool, model: str, milli: int, by: int
    ) -> None:
        now, planned, _ = STAGE_RESOURCES[allocation.stage]
        if len(self._by_name) > 1:
            for queue in leaf.path:
                queue.age(self._state.now)
        if planned.compute:
            for queue in leaf.path:
                queue.cpu_milli += allocation.shape.cpu_milli * by
                queue.memory_mib += allocation.shape.memory_mib * by
        milli *= by
        for account in leaf.charged_for(model):
            if now.compute:
                account.now += milli
            elif planned.compute:
                account.promised += milli
            if planned.compute:
                account.planned += milli
                account.online += milli * online

    def _rebuild(self) -> None:
        state = self._state
        specs = {"default": QueueSpec(name="default")}
        specs |= {spec.name: spec for spec in state.declared(QueueSpec)}
        lines = {name: _line_of(name, specs) for name in specs}
        guarantees = {name: Counter[str]() for name in specs}
        for name in sorted(specs, key=lambda name: -len(lines[name])):
            # A parent is guaranteed at least what its children are.
            guarantees[name] |= Counter(specs[name].guarantee)
            for parent in lines[name][-2:-1]:
                guarantees[parent] += guarantees[name]
        pasts = state.table(Usage) | {q.name: q.age(state.now) for q in self._by_name.values()}
        self._by_name = {
            name: Queue(spec, guarantees[name], pasts.get(name) or Usage(name, state.now))
            for name, spec in specs.items()
        }
        for name, queue in self._by_name.items():
            queue.path = [self._by_name[each] for each in lines[name]]
            queue.limited = any(each.spec.limit for each in queue.path)
        self._guarantees, self._stale = any(guarantees.values()), False
        self._limits = any(spec.limit for spec in specs.values())
        self._booked.clear()
        for allocation in state.allocations.values():
            self._swap(None, allocation)


def gpus_of(state: ClusterState, allocation: Allocation) -> tuple[str, int]:
    """The model and the milli-GPUs that an allocation counts as."""
    if not allocation.devices:
        return "", 0
    device = state.nodes[allocation.node].hardware.devices[allocation.devices[0]]
    milli = allocation.shape.milli or allocation.shape.share_of(device.memory_mib)[0]
    return device.model, milli * len(allocation.devices)


def _line_of(name: str, specs: dict[str, QueueSpec]) -> list[str]:
    line = [name]
    while (parent := specs[line[0]].parent) in specs and parent and parent not in line:
        line.insert(0, parent)
    return line
