"""Keeping nodes and quota for the first job that cannot start, while harmless ones backfill.

Reservations are renewed in job order in each cycle, so one binds only the jobs behind it. A job
gets nodes unless one ahead waits for the same kind, and a limit unless one ahead is blocked by it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tidelane.core.placement.feasibility import selector_of
from tidelane.core.placement.search import Placer
from tidelane.core.preemption.claim import Claim
from tidelane.core.preemption.victim_index import VictimIndex
from tidelane.core.quota.borrowing import entitlement_now, is_crowded_out
from tidelane.core.quota.limits import NO_AMOUNTS, Amounts, Headroom
from tidelane.core.scheduling.backfill import Opening, earliest_nodes, earliest_quota_ns, gives_way
from tidelane.core.scheduling.order import yields_to_gpu_jobs
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import Cause, Outcome, PendingClass, Reservation
from tidelane.core.state.queues import QuotaAccount
from tidelane.core.state.resources import Placement, accepts
from tidelane.model.records import Workload
from tidelane.model.shape import Shape
from tidelane.model.units import MINUTE, NEVER

PATIENCE_NS = 10 * MINUTE
MAX_ON_NODES = 8
REPLAN_NS = MINUTE


class Withheld(NamedTuple):
    """What reservations keep from one claim."""

    nodes: frozenset[str] = frozenset()
    quota: Amounts = NO_AMOUNTS
    by: Sequence[tuple[Reservation, frozenset[str]]] = ()

    def outcome_for(self, placements: Sequence[Placement]) -> Outcome:
        """Names the reservation that keeps the claim from these free devices."""
        for reservation, nodes in self.by:
            if any(placement.node in nodes for placement in placements):
                return Outcome(Cause.NODES_RESERVED, None, reservation)
        if not self.quota:
            return Outcome(Cause.NO_ROOM)
        tightest = min(self.quota, key=lambda a: a.limit - a.planned - self.quota[a])
        holder = next(reservation for reservation, _ in self.by if tightest in reservation.quota)
        return Outcome(Cause.QUOTA_RESERVED, tightest, holder)


_NOTHING = Withheld()


class Reservations:
    def __init__(self, state: ClusterState, placer: Placer, index: VictimIndex) -> None:
        self._state, self._placer, self._index = state, placer, index
        self.for_migrations: dict[str, Reservation] = {}
        """By job. These bind everyone, for the short while that the job takes to exit."""
        self._ahead: list[Reservation] = []
        self._started: set[Shape] = set()
        """In this cycle."""
        self._unmeetable: dict[str, tuple[int, int]] = {}
        """Jobs for which no nodes were found, with the time and the count of changes to nodes."""

    def holders(self) -> list[PendingClass]:
        classes = (self._state.pending.class_of.get(each.job.id) for each in self._ahead)
        return [alike for alike in classes if alike]

    def begin_cycle(self) -> None:
        self._ahead, self._started = [], set()
        if self._unmeetable:
            self._unmeetable = {j: at for j, at in self._unmeetable.items() if self._is_fresh(at)}

    def reserve_for(self, alike: PendingClass) -> Reservation | None:
        """For the head of a class that has just failed to start."""
        job, cause, held = alike.head, alike.outcome.blocked, alike.reservation
        alike.reservation = None
        if cause not in (Cause.NO_ROOM, Cause.NODES_RESERVED, Cause.QUOTA):
            return None
        wants_nodes = cause is not Cause.QUOTA and self._may_have_nodes(job)
        quota = self._quota_for(job, wants_nodes, held.quota if held else {})
        if not (quota or wants_nodes):
            return None
        reservation = held or Reservation(job, self._state.now)
        if (reservation.wants_nodes, reservation.quota) != (wants_nodes, quota):
            reservation.planned_as_of = None
        reservation.job, reservation.wants_nodes, reservation.quota = job, wants_nodes, quota
        # Services do not end. Where they may leave too little, find out before anyone waits.
        if self._state.services and not self._plan(reservation):
            return None
        pairs = (pair for s in self._started for pair in ((s, job.shape), (job.shape, s)))
        reservation.overtaken = any(self._covers(*pair) for pair in pairs)
        self._ahead.append(reservation)
        alike.reservation = reservation
        return reservation

    def release(self, alike: PendingClass) -> None:
        """Its head has started."""
        self._started.add(alike.key.shape)
        if alike.reservation in self._ahead:
            self._ahead.remove(alike.reservation)
        alike.reservation = None

    def withheld_from(self, claim: Claim, preempting: bool = False) -> Withheld:
        job = claim.workload
        if not (self._ahead or self.for_migrations) or claim.placements or job.is_service:
            return _NOTHING
        ahead = [each for each in self._ahead if self._binds(each, job)]
        if claim.dry_run:
            # Its nodes may not exist, so nothing is planned. But no node is rented without quota.
            holding = (each for each in ahead if self._state.now >= each.since_ns + PATIENCE_NS)
            return Withheld(quota={a: amount for r in holding for a, amount in r.quota.items()})
        by = [(each, each.nodes) for each in self.for_migrations.values() if each.job.id != job.id]
        flavors = self._state.queues.flavors(job.spec.queue, job.shape)
        own, quota = {a for f in flavors for a, _ in f.charge.limited}, Counter[QuotaAccount]()
        for reservation in ahead:
            shape, nodes = reservation.job.shape, frozenset[str]()
            if reservation.wants_nodes and shape.gpus and yields_to_gpu_jobs(self._state, job):
                nodes = self._placer.nodes_with_gpus_for(shape)  # Their cores go with those GPUs.
            if self._would_delay(job, reservation, preempting):
                nodes |= reservation.nodes
                quota.update({a: n for a, n in reservation.quota.items() if a in own})
            elif not nodes:
                continue
            by.append((reservation, nodes))
        return Withheld(frozenset().union(*(nodes for _, nodes in by)), quota, by)

    def _binds(self, reservation: Reservation, job: Workload) -> bool:
        holder, state = reservation.job, self._state
        waits = holder.id != job.id and holder.id in state.pending.class_of
        return waits and not gives_way(state, job, holder)

    def _would_delay(self, job: Workload, reservation: Reservation, preempting: bool) -> bool:
        state, is_open = self._state, self._is_open_to(job, reservation, preempting)
        if (is_open and not state.time_limited) or not self._plan(reservation):
            return False
        if state.now < reservation.start_ns < NEVER:
            return state.now + (job.time_limit_ns or NEVER) > reservation.start_ns
        return not is_open

    def _is_open_to(self, job: Workload, reservation: Reservation, preempting: bool) -> bool:
        """With no known start, others may fill it: while it is new, and after a job ahead starts.

        Otherwise a gang would idle the fleet until that one job has ended.
        """
        state, is_new = self._state, self._state.now < reservation.since_ns + PATIENCE_NS
        if reservation.holding or not (is_new or reservation.overtaken):
            return False
        if preempting and state.queues.have_guarantees:
            # Nobody is preempted for a borrower whose room the holder would reclaim at once.
            return entitlement_now(state, reservation.job) <= entitlement_now(state, job)
        return True

    def _plan(self, reservation: Reservation) -> bool:
        """Choose its nodes and its start. False if the ending of jobs is not enough for it."""
        state, job = self._state, reservation.job
        if reservation.planned_as_of and self._is_fresh(reservation.planned_as_of):
            return True
        if job.id in self._unmeetable:
            return False
        quota_ns = earliest_quota_ns(state, job, reservation.quota)
        opening: Opening | None = Opening(frozenset(), state.now)
        if reservation.wants_nodes:
            emptiest = self._index.emptiest(job.shape, selector_of(state, job))
            opening = earliest_nodes(state, job, emptiest, reservation.nodes)
        if opening is None or quota_ns is None:
            self._unmeetable[job.id] = state.now, state.node_changes
            return False
        reservation.nodes, reservation.start_ns = opening.nodes, max(opening.start_ns, quota_ns)
        reservation.planned_as_of = state.now, state.node_changes
        return True

    def _is_fresh(self, as_of: tuple[int, int]) -> bool:
        at_ns, node_changes = as_of
        return self._state.now < at_ns + REPLAN_NS and node_changes == self._state.node_changes

    def _may_have_nodes(self, job: Workload) -> bool:
        ahead = [each.job.shape for each in self._ahead if each.wants_nodes]
        is_first = len(ahead) < MAX_ON_NODES and not any(self._covers(s, job.shape) for s in ahead)
        return is_first and not is_crowded_out(self._state, job)

    def _quota_for(self, job: Workload, with_nodes: bool, kept: Amounts) -> dict[QuotaAccount, int]:
        """Its part of every limit if it waits for nodes, else of those that have blocked it."""
        state, members, queue = self._state, job.spec.nodes.min, self._state.queues[job.spec.queue]
        if not queue.limited:
            return {}
        headroom = Headroom(state, job, planned=False)
        options = [
            (headroom.shortfall(charge, members), charge)
            for _, charge in state.queues.flavors(queue.name, job.shape)
            if all(amount * members <= account.limit for account, amount in charge.limited)
        ]
        if not options:
            return {}
        short, charge = min(options, key=lambda option: sum(option[0].values()))
        # What ends under the innermost of these limits frees as much under those above it.
        wanted = {*kept, *(a for a in short if a.queue == list(short)[-1].queue)}
        wanted -= {a for each in self._ahead if not each.wants_nodes for a in each.quota}
        return {a: amount * members for a, amount in charge.limited if with_nodes or a in wanted}

    def _covers(self, a: Shape, b: Shape) -> bool:
        """Whether every kind of node that suits `b` suits `a`, so that one reservation will do."""
        if bool(a.gpus) != bool(b.gpus) or not set(a.selector) <= set(b.selector):
            return False
        models = self._state.capacity.card_mib if a.models != b.models else ()
        suited = all(accepts(a.models, model) for model in models if accepts(b.models, model))
        return suited and dict(a.resources).keys() <= dict(b.resources).keys()
