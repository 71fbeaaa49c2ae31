"""Bringing data to the nodes where work would run, before that work takes their GPUs.

Work is placed only where its data is. Work that finds no such place is placed as if its data were
everywhere. That is undone, and the nodes that it chose are told to fetch. Their GPUs stay open to
others meanwhile, and once the data is there the job reserves them as any job would.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial
from math import ceil
from typing import NamedTuple

from tidelane.core.lifecycle.copies import order, plan_fetch
from tidelane.core.preemption.claim import Claim, Grounds
from tidelane.core.preemption.policy import might_preempt
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.scheduling.backfill import earliest_nodes, emptiest_first
from tidelane.core.scheduling.near_data import place_as_if_fetched, rings_around
from tidelane.core.scheduling.reservations import PATIENCE_NS
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.data import NodeTest
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import Cause, Outcome, Priority, priority_of, scheduling_key
from tidelane.core.state.resources import Free, usable_devices
from tidelane.model.data import Copy
from tidelane.model.records import Workload
from tidelane.model.units import MINUTE, SECOND, WHOLE_GPU

MAX_FETCHES = 8
"""Of one data set at once. A wider gang fetches to all its nodes."""
MAX_PLACED = 64
"""How many equal jobs or replicas are placed to find the nodes for them."""
MAX_PLACED_IN_CYCLE = 16
"""The classes that come after so many have their turn a moment later."""
MAX_FETCHING_AHEAD = 4
"""How many classes of jobs that have no room yet fetch to the nodes that will open first."""
LOOK_AHEAD_EVERY_NS = MINUTE

_HOPELESS = (Cause.ADMISSION_HOLD, Cause.UNSCHEDULABLE)
_OUT_OF_LINE = (*_HOPELESS, Cause.QUOTA, Cause.CANNOT_BORROW)


class _Plan(NamedTuple):
    """Where a job and the equal ones behind it will start when their data is there."""

    jobs: int
    first: dict[NodeInfo, Free]
    """The nodes of the first, and what they had free."""
    milli: Counter[str]
    """The GPUs of them all, by node."""


class Staging:
    """Not journaled: all but the copies can be worked out anew."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._state, self._scheduler = scheduler.state, scheduler
        self.kept_for: dict[str, frozenset[str]] = {}
        """By service, the nodes whose copies its next replicas are to use."""
        self._plans: dict[str, _Plan] = {}
        self._last_plans: dict[str, _Plan] = {}
        self._meant = Counter[str]()
        """The sum of this cycle's plans, which the jobs behind them plan around."""
        self._emptying: dict[str, frozenset[str]] = {}
        """By job, the nodes whose caches it waits for. Jobs behind it use no data there."""
        self._were_emptying: dict[str, frozenset[str]] = {}
        self._ahead: set[str] = set()
        self._in_vain: dict[str, int] = {}
        """Jobs for which no node could fetch ahead, and when to look again."""
        self._placed = 0
        self._no_room: set[Hashable] = set()
        """Kinds of jobs for which no node is left in this cycle, whichever data they name."""

    def begin_cycle(self) -> None:
        """Only for a cycle in which every class has a turn."""
        if self._state.data.datasets:
            self._last_plans, self._were_emptying = self._plans, self._emptying
            self._plans, self._meant, self._emptying, self._ahead = {}, Counter(), {}, set()
            self._in_vain = {j: ns for j, ns in self._in_vain.items() if ns > self._state.now}
            self._placed, self._no_room = 0, set()

    def try_schedule(self, claim: Claim, behind: Sequence[Workload] = ()) -> Outcome:
        """The attempt for a job with data. If it waits, it and the equal jobs `behind` fetch."""
        state, job, attempt = self._state, claim.workload, self._scheduler.try_schedule
        if plan := self._plans.pop(job.id, None):
            self._meant.subtract(plan.milli)
            self._no_room.clear()
        if closed := {n for id_, nodes in self._emptying.items() if id_ != job.id for n in nodes}:
            claim = claim._replace(excluded=closed.union(claim.excluded))
        may_preempt = might_preempt(state, claim)
        holds_back = may_preempt and job.spec.tier != "online"
        outcome = attempt(claim._replace(grounds=Grounds.NONE) if holds_back else claim)
        if not outcome.blocked or outcome.blocked in _HOPELESS:
            return outcome
        has_chance = may_preempt or state.in_transit or self._scheduler.placer.has_room(job)
        if has_chance and self._stage(claim, behind, plan or self._last_plans.get(job.id)):
            return outcome
        outcome = attempt(claim) if holds_back else outcome
        if outcome.blocked is Cause.DATA and claim.essential:
            self._fetch_ahead(job)
        infos = (state.node_infos[name] for name in closed if name in state.node_infos)
        if outcome.blocked and any(state.data.admits(job, info) for info in infos):
            return Outcome(Cause.DATA)  # Or it would reserve the nodes that it is kept from.
        return outcome

    def place(
        self,
        claims: Iterable[Claim],
        workload: Workload,
        on_cannot_fetch: Callable[[NodeInfo], None] = lambda _: None,
    ) -> list[list[NodeInfo]]:
        """The nodes on which equal claims would start, up to the first that would not."""
        state, gangs = self._state, list[list[NodeInfo]]()
        mark, untried = state.mark(), dict(state.pending.untried)
        can_fetch, fetching = self.can_fetch(workload), state.data.fetching_nodes(workload)
        meant = Counter[str]() if workload.is_service else self._meant
        lacks = partial(state.data.lacking, workload.spec.data)

        def may_use(info: NodeInfo) -> bool:
            if _is_spoken_for(info, workload, meant[info.node.id]):
                return not lacks(info)
            if not can_fetch(info):
                on_cannot_fetch(info)
            return can_fetch(info)

        for claim in claims:
            current = claim._replace(workload=state.workloads[claim.workload.id])
            if not (members := place_as_if_fetched(self._scheduler, current, may_use)):
                break
            gangs.append([state.node_infos[member.node] for member in members])
            fetching.update(info.node.id for info in gangs[-1] if lacks(info))
            if len(fetching) > MAX_FETCHES and not workload.is_service:
                break
        state.roll_back(mark)
        state.pending.untried = untried
        return gangs

    def fetch(self, workload: Workload, gangs: Iterable[Sequence[NodeInfo]]) -> None:
        """Work whose nodes are taken while they fetch does not start one fetch after another."""
        state, is_kept = self._state, self._kept_from(workload)
        limit = cache(partial(self._max_fetches, workload))
        for gang in gangs:
            fetches = [f for info in gang if (f := plan_fetch(state, workload, info, is_kept))]
            nodes = {copy.node for fetch in fetches for copy in fetch.ordered}
            if nodes and len(nodes | state.data.fetching_nodes(workload)) <= limit():
                for fetch in fetches:
                    order(state, fetch)

    def can_fetch(self, workload: Workload) -> NodeTest:
        is_kept = self._kept_from(workload)
        return cache(lambda info: plan_fetch(self._state, workload, info, is_kept) is not None)

    def _stage(self, claim: Claim, behind: Sequence[Workload], plan: _Plan | None) -> bool:
        """Returns whether there is a place for the job that only lacks its data."""
        state, job, jobs = self._state, claim.workload, [claim.workload, *behind]
        if not (plan and plan.jobs >= len(jobs) and self._stands(plan, job)):
            if (kind := _kind_of(state, claim)) in self._no_room:
                return False
            if self._placed >= MAX_PLACED_IN_CYCLE:
                state.set_alarm("more staging", state.now + SECOND // 10, schedules=True)
                return True
            uncacheable = list[NodeInfo]()
            claims = (claim._replace(workload=each, max_members=0) for each in jobs)
            gangs = self.place(claims, job, uncacheable.append)
            if kind and not (gangs or uncacheable):
                self._no_room.add(kind)
            if not (gangs and any(state.data.lacking(job.spec.data, info) for info in gangs[0])):
                return False
            changes = state.data.changes
            self.fetch(job, gangs)
            self._placed += len(gangs) if state.data.changes > changes or not plan else 0
            plan = _Plan(len(jobs), {info: info.planned for info in gangs[0]}, Counter())
            for info in (info for gang in gangs for info in gang):
                plan.milli[info.node.id] += job.gang_milli // job.spec.nodes.min
        self._plans[job.id] = plan
        self._meant.update(plan.milli)
        return True

    def _stands(self, plan: _Plan, job: Workload) -> bool:
        """Whether the first job's nodes still suit it, and fetch what they lack or may not yet."""
        data, infos = self._state.data, self._state.node_infos
        if not (
            any(data.lacking(job.spec.data, info) for info in plan.first)
            and all(infos.get(info.node.id) is info and info.open for info in plan.first)
        ):
            return False
        if len(data.fetching_nodes(job)) >= max(MAX_FETCHES, job.spec.nodes.min):
            return all(i.planned == free or i.holds(job.shape) for i, free in plan.first.items())
        return all(
            info.planned == free and not data.distance(job, info).transfer.mib
            for info, free in plan.first.items()
        )

    def _fetch_ahead(self, job: Workload) -> None:
        """Without this a gang would never have nodes with its data to reserve."""
        state, data = self._state, self._state.data
        if len(self._ahead - {job.id}) >= MAX_FETCHING_AHEAD or state.pools.may_provide_for(job.id):
            return
        if len(data.fetching_nodes(job)) >= job.spec.nodes.min:
            self._ahead.add(job.id)
        elif job.id in self._in_vain:
            state.set_alarm(f"fetch ahead for {job.id}", self._in_vain[job.id], schedules=True)
        elif nodes := self._opening_first(job, self.can_fetch(job)):
            self._ahead.add(job.id)
            self.fetch(job, [[state.node_infos[name] for name in sorted(nodes)]])
        elif not self._wait_for_caches(job):
            self._in_vain[job.id] = state.now + LOOK_AHEAD_EVERY_NS

    def _wait_for_caches(self, job: Workload) -> bool:
        """Keep later jobs from holding the caches full, once it has waited long enough."""
        state, could_hold = self._state, partial(_could_hold_once_jobs_end, self._state, job)
        if state.now < (due_ns := job.submitted_ns + PATIENCE_NS):
            state.set_alarm(f"caches for {job.id}", due_ns, schedules=True)
            return False
        if state.data.failure_of(job.spec.data) or not (
            nodes := self._opening_first(job, could_hold)
        ):
            return False
        self._ahead.add(job.id)
        self._emptying[job.id] = nodes
        return True

    def _opening_first(self, job: Workload, may_use: NodeTest) -> frozenset[str]:
        """A node that opens sooner is not worth a second transfer, nor one that is paid for."""
        state, kept = self._state, self._were_emptying.get(job.id, frozenset())
        infos = sorted(emptiest_first(state), key=partial(state.data.distance, job))
        for ring in rings_around(state, job, may_use):
            with state.data.assuming(job, *ring):
                if opening := earliest_nodes(state, job, infos, kept):
                    return opening.nodes
        return frozenset()

    def _max_fetches(self, workload: Workload) -> int:
        names, classes = set(workload.spec.data), self._state.pending.classes.items()
        waiting = sum(len(c.jobs) * k.nodes.min for k, c in classes if names.intersection(k.data))
        waiting += len(self.kept_for.get(workload.id, ()))
        return max(min(waiting, MAX_FETCHES), workload.spec.nodes.min)

    def _kept_from(self, workload: Workload) -> Callable[[Copy], bool]:
        """Work evicts nothing that older or higher work waits to use, so no two take turns."""
        state, rank = self._state, _rank(workload)

        @cache
        def for_jobs() -> set[str]:
            classes = state.pending.classes.values()
            in_line = (c for c in classes if c.key.data and c.outcome.blocked not in _OUT_OF_LINE)
            return {name for c in in_line if _rank(c.head) > rank for name in c.key.data}

        def is_kept(copy: Copy) -> bool:
            services = (state.workloads[s] for s, on in self.kept_for.items() if copy.node in on)
            return copy.dataset in for_jobs() or any(
                copy.dataset in service.spec.data and _rank(service) > rank for service in services
            )

        return is_kept


def _rank(workload: Workload) -> tuple[Priority, int]:
    return priority_of(workload), -workload.number


def _kind_of(state: ClusterState, claim: Claim) -> Hashable:
    """Equal for claims that would get the same nodes if all data were everywhere. None if unsure.

    A gang may join free nodes to those with its data, and a short job may end in time.
    """
    key = scheduling_key(claim.workload)
    if key.nodes.max > 1 or key.time_limited:
        return None
    sites = state.data.site_terms(key.data)
    return key._replace(data=()), sites, claim.grounds, frozenset(claim.excluded)


def _is_spoken_for(info: NodeInfo, workload: Workload, meant_milli: int) -> bool:
    if not meant_milli:
        return False
    free = len(usable_devices(info.free, info.node.hardware, workload.shape))
    return free < ceil((meant_milli + workload.gang_milli // workload.spec.nodes.min) / WHOLE_GPU)


def _could_hold_once_jobs_end(state: ClusterState, job: Workload, info: NodeInfo) -> bool:
    owners = (state.workloads[each.workload] for each in info.allocations.values())
    lasting = {name for owner in owners if owner.is_service for name in owner.spec.data}
    return state.data.fits_in_cache(lasting.union(job.spec.data), info)
