"""The tree of queues, and how much of each resource each one holds."""

from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from tidelane.core.state.capacity import ClusterCapacity
from tidelane.core.state.resources import Free, accepts, counts_as
from tidelane.core.state.store import StateStore
from tidelane.model.records import Allocation, Declaration, Usage, Workload
from tidelane.model.shape import Shape
from tidelane.model.specs.queue import ANY_MODEL, CPU, MEMORY, QueueSpec
from tidelane.model.states import STAGE_RESOURCES
from tidelane.model.units import DAY, NEVER

HALF_LIFE_NS = DAY
"""How fast past use stops counting against a queue."""
MAX_CACHED_SHAPES = 4096


@dataclass(eq=False, slots=True)
class QuotaAccount:
    """One resource of one queue, in thousandths of a GPU, a core, a MiB or a named thing.

    Like a node's resources it is counted twice: as it is now, and as it is planned to be.
    """

    queue: str
    resource: str
    """A key of the spec's `guarantee` or `limit`."""
    guarantee: int
    limit: int
    now: int = 0
    planned: int = 0
    nominated: int = 0
    """The part of `planned` that is not held yet."""
    online: int = 0
    """The part of `planned` that is online work."""
    unpreemptible: int = 0
    """The part of `planned` that has `preemption: never`."""


class Debit(NamedTuple):
    account: QuotaAccount
    amount: int


@dataclass(eq=False, slots=True)
class Charge:
    """What one member of a gang counts in its queue and in those above it."""

    has_gpus: bool
    debits: list[Debit] = field(default_factory=list)
    limited: list[Debit] = field(default_factory=list)
    """Those of the debits whose account has a limit."""
    guaranteed: dict[str, list[Debit]] = field(default_factory=dict)
    """By queue, those whose guarantee decides whether it borrows.

    For work with GPUs these are its GPUs alone, so that cores never stand between a queue and the
    GPUs that it is guaranteed.
    """
    beside_gpus: list[Debit] = field(default_factory=list)
    """The other guaranteed debits. They count only where that resource is what a node lacks."""


class Flavor(NamedTuple):
    """GPU models that a queue's quota does not tell apart."""

    models: frozenset[str] | None
    """None for all that the work accepts."""
    charge: Charge


class Queue:
    def __init__(self, spec: QueueSpec, guarantee: Counter[str], past: Usage) -> None:
        self.name, self.spec, self.past = spec.name, spec, past
        self.path: list[Queue] = []
        """From the top of the tree down to itself."""
        self.accounts = [
            QuotaAccount(spec.name, key, guarantee[key], spec.limit.get(key, NEVER))
            for key in dict.fromkeys((ANY_MODEL, CPU, MEMORY, *guarantee, *spec.limit))
        ]
        self.gpus, self.cpu, self.memory = self.accounts[:3]
        self.limited = False
        """Whether a limit applies to it, its own or one above."""
        self.cpu_only_allocations = 0
        self._charges: dict[tuple[Shape, str, int], Charge] = {}

    def charge(self, shape: Shape, model: str, gpu_milli: int) -> Charge:
        if (charge := self._charges.get((shape, model, gpu_milli))) is None:
            if len(self._charges) > MAX_CACHED_SHAPES:
                self._charges.clear()
            charge = self._charges[shape, model, gpu_milli] = self._charge(shape, model, gpu_milli)
        return charge

    def usage_until(self, now_ns: int) -> Usage:
        """The average of past use, moved toward the present use."""
        past = self.past
        if now_ns <= past.at_ns:
            return past
        kept = 0.5 ** ((now_ns - past.at_ns) / HALF_LIFE_NS)
        return Usage(
            past.id,
            now_ns,
            kept * past.gpu_milli + (1 - kept) * self.gpus.planned,
            kept * past.cpu_milli + (1 - kept) * self.cpu.planned,
            kept * past.memory_mib + (1 - kept) * self.memory.planned / 1000,
        )

    def _charge(self, shape: Shape, model: str, gpu_milli: int) -> Charge:
        of_host, charge = host_amounts(shape), Charge(has_gpus=bool(shape.gpus))
        for account in (account for queue in self.path for account in queue.accounts):
            key = account.resource
            is_gpu = key not in of_host and (key == ANY_MODEL or counts_as(key, model))
            if amount := gpu_milli if is_gpu else of_host.get(key, 0):
                charge.debits.append(debit := Debit(account, amount))
                if account.limit != NEVER:
                    charge.limited.append(debit)
                if account.guarantee and is_gpu == charge.has_gpus:
                    charge.guaranteed.setdefault(account.queue, []).append(debit)
                elif account.guarantee:
                    charge.beside_gpus.append(debit)
        return charge


class _Booking(NamedTuple):
    queue: Queue
    charge: Charge
    online: bool
    unpreemptible: bool


class QueueTree:
    def __init__(self, store: StateStore, capacity: ClusterCapacity) -> None:
        self._store, self._capacity = store, capacity
        self._by_name: dict[str, Queue] = {}
        self._booked: dict[str, _Booking] = {}
        self._flavors: dict[tuple[str, Shape], list[Flavor]] = {}
        self._flavors_version = -1
        self._stale = True
        self._guarantees = self._limits = False
        self.refresh()
        store.watch(Allocation, self._allocation_changed)
        store.watch(Declaration, self._declaration_changed)
        store.watch(Workload, self._workload_changed)

    def __getitem__(self, name: str) -> Queue:
        if self._stale:
            self.refresh()
        # The queue of finished work may have been deleted.
        return self._by_name.get(name) or self._by_name["default"]

    def all(self) -> list[Queue]:
        self.refresh()
        return list(self._by_name.values())

    @property
    def have_guarantees(self) -> bool:
        if self._stale:
            self.refresh()
        return self._guarantees

    @property
    def have_quotas(self) -> bool:
        return self.have_guarantees or self._limits

    def charge_of(self, allocation: Allocation) -> Charge:
        if self._stale:
            self.refresh()
        return self._booked[allocation.id].charge

    def flavors(self, queue_name: str, shape: Shape) -> list[Flavor]:
        """The ways in which the shape could be charged, given the GPU models that there are."""
        queue, capacity = self[queue_name], self._capacity
        if self._flavors_version != capacity.version or len(self._flavors) > MAX_CACHED_SHAPES:
            self._flavors_version, self._flavors = capacity.version, {}
        if (flavors := self._flavors.get((queue_name, shape))) is None:
            flavors = self._flavors[queue_name, shape] = _flavors(queue, shape, capacity.card_mib)
        return flavors

    def refresh(self) -> None:
        """Build the tree anew if a spec has changed. No step ends with that left undone."""
        if not self._stale:
            return
        store, now_ns = self._store, self._store.now
        specs = {"default": QueueSpec(name="default")}
        specs |= {spec.name: spec for spec in store.declared(QueueSpec)}
        paths = {name: _path_of(name, specs) for name in specs}
        guarantees = {name: Counter[str]() for name in specs}
        for name in sorted(specs, key=lambda name: -len(paths[name])):
            # A parent is guaranteed at least what its children are.
            guarantees[name] |= Counter(specs[name].guarantee)
            for parent in paths[name][-2:-1]:
                guarantees[parent] += guarantees[name]
        pasts = store.table(Usage) | {q.name: q.usage_until(now_ns) for q in self._by_name.values()}
        self._by_name = {
            name: Queue(spec, guarantees[name], pasts.get(name) or Usage(name, now_ns))
            for name, spec in specs.items()
        }
        for name, queue in self._by_name.items():
            queue.path = [self._by_name[each] for each in paths[name]]
            queue.limited = any(each.spec.limit for each in queue.path)
        self._guarantees = any(guarantees.values())
        self._limits = any(spec.limit for spec in specs.values())
        self._stale, self._booked, self._flavors = False, {}, {}
        for allocation in store.allocations.values():
            self._allocation_changed(None, allocation)

    def _declaration_changed(self, before: Declaration | None, after: Declaration | None) -> None:
        self._stale |= any(d and isinstance(d.spec, QueueSpec) for d in (before, after))

    def _workload_changed(self, before: Workload | None, after: Workload | None) -> None:
        if before and after and before.spec is not after.spec:
            was, spec = before.spec, after.spec
            self._stale |= _TERMS(was) != _TERMS(spec)

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        if self._stale or (before and after and _COUNTS[before.stage] == _COUNTS[after.stage]):
            return
        if before:
            self._book(before, self._booked.pop(before.id), -1)
        if after:
            spec = self._store.workloads[after.workload].spec
            queue = self[spec.queue]
            charge = queue.charge(after.shape, *gpus_of(self._store, after))
            booking = _Booking(queue, charge, spec.tier == "online", spec.preemption == "never")
            self._booked[after.id] = booking
            self._book(after, booking, 1)

    def _book(self, allocation: Allocation, booking: _Booking, times: int) -> None:
        (now, planned), (leaf, charge, online, unpreemptible) = _COUNTS[allocation.stage], booking
        if planned:
            now_ns = self._store.now
            for queue in leaf.path if len(self._by_name) > 1 else ():
                if now_ns > queue.past.at_ns:
                    queue.past = queue.usage_until(now_ns)
            if not charge.has_gpus:
                leaf.cpu_only_allocations += times
        for account, amount in charge.debits:
            amount *= times
            if now:
                account.now += amount
            if planned:
                account.planned += amount
                if not now:
                    account.nominated += amount
                if online:
                    account.online += amount
                if unpreemptible:
                    account.unpreemptible += amount


_TERMS = attrgetter("queue", "tier", "preemption")
_COUNTS = {stage: (r.now.compute, r.planned.compute) for stage, r in STAGE_RESOURCES.items()}
"""Whether a stage counts against quota, now and as planned. Suspended work does not."""


def host_amounts(of: Shape | Free) -> dict[str, int]:
    """Cores, memory and named resources, by the keys and in the units of a quota."""
    named = {name.upper(): count * 1000 for name, count in of.resources}
    return named | {CPU: of.cpu_milli, MEMORY: of.memory_mib * 1000}


def gpus_of(store: StateStore, allocation: Allocation) -> tuple[str, int]:
    """The model and the milli-GPUs that an allocation counts as."""
    if not allocation.devices:
        return "", 0
    device = store.nodes[allocation.node].hardware.devices[allocation.devices[0]]
    milli = allocation.shape.milli or allocation.shape.share_of(device.memory_mib)[0]
    return device.model, milli * len(allocation.devices)


def _flavors(queue: Queue, shape: Shape, card_mib: dict[str, int]) -> list[Flavor]:
    by_accounts: dict[tuple[QuotaAccount, ...], list[str]] = {}
    for model, mib in card_mib.items() if shape.gpus else ():
        if accepts(shape.models, model):
            debits = queue.charge(shape, model, shape.share_of(mib)[0]).debits
            by_accounts.setdefault(tuple(debit.account for debit in debits), []).append(model)
    flavors = []
    for models in by_accounts.values():
        # On the largest card a share of memory counts least, and nothing is ruled out wrongly.
        largest = max(models, key=card_mib.__getitem__)
        charge = queue.charge(shape, largest, shape.gpus * shape.share_of(card_mib[largest])[0])
        flavors.append(Flavor(frozenset(models) if len(by_accounts) > 1 else None, charge))
    return flavors or [Flavor(None, queue.charge(shape, "", shape.gpus * shape.milli))]


def _path_of(name: str, specs: dict[str, QueueSpec]) -> list[str]:
    path = [name]
    while (parent := specs[path[0]].parent) in specs and parent and parent not in path:
        path.insert(0, parent)
    return path
