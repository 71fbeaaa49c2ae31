"""Keeping part of a limit for a queue's first job, or smaller ones would use it up for ever."""

from collections.abc import Iterable
from typing import NamedTuple

from tidelane.core.quota.borrowing import branches, is_owed
from tidelane.core.quota.limits import admission_hold_on, gpu_milli
from tidelane.core.scheduling.backfill import PATIENCE_NS, gives_way
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import Priority, SchedulingKey, priority_of
from tidelane.core.state.queues import QuotaAccount, gpus_of
from tidelane.core.state.resources import accepts
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import STAGE_RESOURCES, Stage
from tidelane.model.units import MINUTE, NEVER


class Earmark(NamedTuple):
    job: Workload
    account: QuotaAccount


class Earmarks:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._firsts: dict[str, Workload] = {}
        """By limited queue."""
        self._openings: dict[tuple[str, QuotaAccount], int] = {}
        self._openings_ns = 0

    def refresh(self, everyone: bool) -> None:
        """Find each queue's first job, among all lines or else among those with a newcomer."""
        state, queues, waiting = self._state, self._state.queues, self._state.pending
        requests: Iterable[SchedulingKey] = waiting.untried
        if everyone or any(job.id not in waiting.key_by_id for job in self._firsts.values()):
            self._firsts, requests = {}, waiting.lines if queues.bind_anyone else ()
        for request in requests:
            limited = request.shape.gpus and queues[request.queue].limited
            if limited and (line := waiting.lines.get(request)):
                job, first = state.workloads[line[0][1]], self._firsts.get(request.queue)
                if first and _standing(first) >= _standing(job):
                    continue
                if not admission_hold_on(state, job) and state.feasibility.has_nodes_for(job):
                    self._firsts[request.queue] = job

    def against(self, job: Workload) -> Earmark | None:
        """What keeps a job from a part of a limit that is free."""
        state, waiting = self._state, self._state.pending.key_by_id
        if not self._firsts or job.is_service or not job.shape.gpus:
            return None
        for first in self._firsts.values():
            if state.now < first.submitted_ns + PATIENCE_NS or _standing(first) <= _standing(job):
                continue
            if first.id not in waiting or waiting[first.id] == waiting.get(job.id):
                continue
            needed = gpu_milli(first) + gpu_milli(job)
            for account in self._limits_on(job):
                if account.planned + needed > account.limit and account in self._limits_on(first):
                    earmark = Earmark(first, account)
                    if self._can_be_met(earmark) and not self._lets_pass(earmark, job):
                        return earmark
        return None

    def _models(self, job: Workload) -> list[str]:
        return [model for model in +self._state.capacity.gpus if accepts(job.shape.models, model)]

    def _limits_on(self, job: Workload) -> list[QuotaAccount]:
        """The limits that it counts in, whichever model it gets."""
        path = self._state.queues[job.spec.queue].path
        limits = [a for queue in path for a in queue.accounts if a.limit != NEVER]
        return [account for account in limits if all(map(account.covers, self._models(job)))]

    def _can_be_met(self, earmark: Earmark) -> bool:
        """Whether the ending of jobs is enough. Services do not end."""
        state, (first, account) = self._state, earmark
        replicas = (replica for id_ in state.services for replica in state.members(id_))
        held = sum(self._charge(account, replica) for replica in replicas)
        return held + gpu_milli(first) <= account.limit

    def _lets_pass(self, earmark: Earmark, job: Workload) -> bool:
        state, first, queues = self._state, earmark.job, self._state.queues
        if priority_of(job) < priority_of(first) and gives_way(state, job, first):
            return True
        own, _ = branches(queues[job.spec.queue], queues[first.spec.queue])
        online = job.spec.tier == "online"
        if any(is_owed(own, model, gpu_milli(job), online) for model in self._models(job)):
            return True
        if not (job.job.max_duration and state.time_limited):
            return False
        # Looking at every allocation is dear, so the answer stands for a minute.
        if state.now >= self._openings_ns + MINUTE:
            self._openings_ns, self._openings = state.now, {}
        if (key := (first.id, earmark.account)) not in self._openings:
            self._openings[key] = self._opening_ns(earmark)
        return state.now + job.job.max_duration <= self._openings[key] < NEVER

    def _opening_ns(self, earmark: Earmark) -> int:
        """When time limits leave enough of the limit."""
        first, account = earmark
        excess, at_ns = account.planned + gpu_milli(first) - account.limit, self._state.now
        limited = (a for a in self._state.allocations.values() if a.ends_ns != NEVER)
        for allocation in sorted(limited, key=lambda a: a.ends_ns):
            if excess <= 0:
                break
            excess, at_ns = excess - self._charge(account, allocation), allocation.ends_ns
        return at_ns if excess <= 0 else NEVER

    def _charge(self, account: QuotaAccount, allocation: Allocation) -> int:
        state = self._state
        model, milli = gpus_of(state, allocation)
        queue = state.queues[state.workloads[allocation.workload].spec.queue]
        counts = STAGE_RESOURCES[allocation.stage].planned.compute and account in queue.charged_for(
            model
        )
        return milli if counts else 0


def is_behind_a_leaver(state: ClusterState, job: Workload) -> bool:
    """Whether a job that is stopping will soon wait ahead of it, for the quota that it leaves."""
    if not state.queues[job.spec.queue].limited:
        return False
    moving = (a for info in state.in_transit.values() for a in info.allocations.values())
    leavers = (state.workloads[a.workload] for a in moving if a.stage is Stage.STOPPING)
    return any(
        other.spec.queue == job.spec.queue and _standing(other) > _standing(job)
        for other in leavers
        if not (other.is_service or other.outcome)
    )


def _standing(job: Workload) -> tuple[Priority, bool, int]:
    return priority_of(job), job.job.idle_timeout is not None, -job.number
