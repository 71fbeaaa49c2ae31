"""Bringing data to the nodes where work would run, before that work takes their GPUs.

Work is placed only where its data is. Work that finds no such place is placed as if its data were
everywhere. That is undone, and the nodes that it chose are told to fetch. Their GPUs stay open to
others meanwhile, and once the data is there the job reserves them as any job would.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from math import ceil

from tidelane.core.lifecycle.copies import order, plan_fetch
from tidelane.core.preemption.claim import Claim, Grounds
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.scheduling.backfill import earliest_nodes, emptiest_first
from tidelane.core.scheduling.reservations import PATIENCE_NS
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import Cause, Outcome, Priority, priority_of
from tidelane.core.state.resources import usable_devices
from tidelane.model.data import Copy
from tidelane.model.records import Allocation, Workload
from tidelane.model.units import WHOLE_GPU

MAX_FETCHES = 8
"""Of one data set at once. A wider gang fetches to all its nodes."""
MAX_PLACED = 64
"""How many equal jobs or replicas are placed to find the nodes for them."""
MAX_FETCHING_AHEAD = 4
"""How many classes of jobs that have no room yet fetch to the nodes that will open first."""

_HOPELESS = (Cause.ADMISSION_HOLD, Cause.UNSCHEDULABLE)
_OUT_OF_LINE = (*_HOPELESS, Cause.QUOTA, Cause.CANNOT_BORROW)

NodeTest = Callable[[NodeInfo], bool]


def place_as_if_fetched(
    scheduler: Scheduler, claim: Claim, may_fetch: NodeTest
) -> list[Allocation]:
    """Nearest to its data first. Offline work would rather fetch than preempt; online cannot wait.

    Returns what it has booked, which the caller is to roll back.
    """
    state, workload = scheduler.state, claim.workload
    polite, distance = claim._replace(grounds=Grounds.NONE), partial(state.data.distance, workload)
    rings: list[NodeTest] = [
        lambda info: not distance(info).transfer.mib,
        lambda info: distance(info).is_free and may_fetch(info),
        lambda info: not distance(info).transfer.mib or may_fetch(info),
    ]
    attempts = [(claim, rings[0])] if workload.spec.tier == "online" else []
    attempts += [(polite, ring) for ring in rings]
    attempts += [(claim, ring) for ring in rings if claim.grounds]
    before = {member.id for member in state.members(workload.id)}
    for each, ring in attempts:
        with state.data.assuming(workload, ring):
            if not scheduler.try_schedule(each).blocked:
                break
    return [member for member in state.members(workload.id) if member.id not in before]


class Staging:
    """Not journaled: all but the copies is worked out anew in each cycle."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._state, self._scheduler = scheduler.state, scheduler
        self.kept_for: dict[str, frozenset[str]] = {}
        """By service, the nodes whose copies its next replicas are to use."""
        self._meant: dict[str, Counter[str]] = {}
        """By job, the milli-GPU of each node that it and its like will take when they can."""
        self._emptying: dict[str, frozenset[str]] = {}
        """By job, the nodes whose caches it waits for. Jobs behind it use no data there."""
        self._were_emptying: dict[str, frozenset[str]] = {}
        self._ahead: set[str] = set()

    def begin_cycle(self) -> None:
        """Only for a cycle in which every class has a turn."""
        if self._state.data.datasets:
            self._were_emptying = self._emptying
            self._meant, self._emptying, self._ahead = {}, {}, set()

    def try_schedule(self, claim: Claim, behind: Sequence[Workload] = ()) -> Outcome:
        """The attempt for a job with data. If it waits, it and the equal jobs `behind` fetch."""
        job, attempt = claim.workload, self._scheduler.try_schedule
        self._meant.pop(job.id, None)
        if closed := {n for id_, nodes in self._emptying.items() if id_ != job.id for n in nodes}:
            claim = claim._replace(excluded=closed.union(claim.excluded))
        is_online = job.spec.tier == "online"
        outcome = attempt(claim if is_online else claim._replace(grounds=Grounds.NONE))
        if not outcome.blocked or outcome.blocked in _HOPELESS:
            return outcome
        first = claim._replace(max_members=0)
        gangs = self.place([first, *(first._replace(workload=each) for each in behind)])
        if gangs and any(self._state.data.lacking(job.spec.data, info) for info in gangs[0]):
            self._meant[job.id] = Counter()
            for info in (info for gang in gangs for info in gang):
                self._meant[job.id][info.node.id] += job.gang_milli // job.spec.nodes.min
            self.fetch(job, gangs)
            return outcome
        outcome = outcome if is_online else attempt(claim)
        if outcome.blocked is Cause.DATA and claim.essential:
            self._fetch_ahead(job)
        infos = (self._state.node_infos[name] for name in closed if name in self._state.node_infos)
        if outcome.blocked and any(self._state.data.admits(job, info) for info in infos):
            return Outcome(Cause.DATA)  # Or it would reserve the nodes that it is kept from.
        return outcome

    def place(self, claims: Sequence[Claim]) -> list[list[NodeInfo]]:
        """The nodes on which equal claims would start, up to the first that would not."""
        state, first = self._state, claims[0].workload
        mark, untried, gangs = state.mark(), dict(state.pending.untried), []
        can_fetch, meant = self.can_fetch(first), sum(self._meant.values(), Counter[str]())

        def may_fetch(info: NodeInfo) -> bool:
            return can_fetch(info) and not _is_spoken_for(info, first, meant[info.node.id])

        for claim in claims[:MAX_PLACED]:
            claim = claim._replace(workload=state.workloads[claim.workload.id])
            if not (members := place_as_if_fetched(self._scheduler, claim, may_fetch)):
                break
            gangs.append([state.node_infos[member.node] for member in members])
            if len(state.data.fetching_nodes(first)) >= MAX_FETCHES:
                break
        state.roll_back(mark)
        state.pending.untried = untried
        return gangs

    def fetch(self, workload: Workload, gangs: Iterable[Sequence[NodeInfo]]) -> None:
        """Work whose nodes are taken while they fetch does not start one fetch after another."""
        state, is_kept = self._state, self._kept_from(workload)
        limit = max(min(self._members_waiting(workload), MAX_FETCHES), workload.spec.nodes.min)
        for gang in gangs:
            fetches = [f for info in gang if (f := plan_fetch(state, workload, info, is_kept))]
            nodes = {copy.node for fetch in fetches for copy in fetch.ordered}
            if len(nodes | state.data.fetching_nodes(workload)) <= limit:
                for fetch in fetches:
                    order(state, fetch)

    def can_fetch(self, workload: Workload) -> NodeTest:
        is_kept = self._kept_from(workload)
        return cache(lambda info: plan_fetch(self._state, workload, info, is_kept) is not None)

    def _fetch_ahead(self, job: Workload) -> None:
        """Without this a gang would never have nodes with its data to reserve."""
        state, data = self._state, self._state.data
        if state.pools.may_provide_for(job.id):
            return
        if job.id not in self._ahead and len(self._ahead) >= MAX_FETCHING_AHEAD:
            return
        if nodes := self._opening_first(job, self.can_fetch(job)):
            self._ahead.add(job.id)
            self.fetch(job, [[state.node_infos[name] for name in sorted(nodes)]])
        elif state.now < (due_ns := job.submitted_ns + PATIENCE_NS):
            state.set_alarm(f"caches for {job.id}", due_ns, schedules=True)
        elif not data.failure_of(job.spec.data):
            could_hold = partial(_could_hold_once_jobs_end, state, job)
            if nodes := self._opening_first(job, could_hold):
                self._ahead.add(job.id)
                self._emptying[job.id] = nodes

    def _opening_first(self, job: Workload, may_fetch: NodeTest) -> frozenset[str]:
        state, kept = self._state, self._were_emptying.get(job.id, frozenset())
        infos = sorted(emptiest_first(state), key=partial(state.data.distance, job))
        # A node that opens sooner is not worth a second transfer, nor one that is paid for.
        for ring in (
            lambda info: not state.data.distance(job, info).transfer.mib,
            lambda info: state.data.distance(job, info).is_free and may_fetch(info),
            may_fetch,
        ):
            with state.data.assuming(job, ring):
                if opening := earliest_nodes(state, job, infos, kept):
                    return opening.nodes
        return frozenset()

    def _members_waiting(self, workload: Workload) -> int:
        if workload.is_service:
            return len(self.kept_for.get(workload.id, ()))
        names, classes = set(workload.spec.data), self._state.pending.classes.items()
        return sum(len(c.jobs) * k.nodes.min for k, c in classes if names.intersection(k.data))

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


def _is_spoken_for(info: NodeInfo, workload: Workload, meant_milli: int) -> bool:
    if not meant_milli:
        return False
    free = len(usable_devices(info.free, info.node.hardware, workload.shape))
    return free < ceil((meant_milli + workload.gang_milli // workload.spec.nodes.min) / WHOLE_GPU)


def _could_hold_once_jobs_end(state: ClusterState, job: Workload, info: NodeInfo) -> bool:
    owners = (state.workloads[each.workload] for each in info.allocations.values())
    lasting = {name for owner in owners if owner.is_service for name in owner.spec.data}
    return state.data.fits_in_cache(lasting.union(job.spec.data), info)
