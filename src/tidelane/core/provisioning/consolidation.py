"""Moving long jobs off rented nodes, to wherever the rest of their run costs less.

A job moves just after a checkpoint, if all the jobs of its node would do better elsewhere. Every
few minutes a dry run looks ahead, and gets new nodes and copies of data ready for such moves.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from tidelane.core.lifecycle.copies import order, plan_fetch
from tidelane.core.provisioning.dry_run import DryRun
from tidelane.core.provisioning.quotes import Quote
from tidelane.core.provisioning.scale_down import checkpoints_follow, in_service, work_on
from tidelane.core.provisioning.scale_up import Request, ScaleUp
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import scheduling_key
from tidelane.core.state.resources import fits
from tidelane.model.fleet import Machine, MachineStage
from tidelane.model.records import Allocation, Workload
from tidelane.model.specs.dataset import SITE_LABEL
from tidelane.model.states import Stage
from tidelane.model.units import DAY, HOUR, MINUTE, NEVER

REPLAN_NS = 10 * MINUTE
JUST_SAVED_NS = MINUTE
MIN_AGE_NS = 15 * MINUTE
"""A move costs a cold start, so this bounds how often a job is moved."""
YOUNG_NS = HOUR
"""A job that is younger and has not saved yet may soon end. An older one keeps its node."""
OVERLAP_NS = HOUR
"""What is allowed for paying two nodes while a job waits for its checkpoint."""
MAX_TRIES = 64


class Move(NamedTuple):
    nodes: list[str]
    """Where it would go now."""
    allowed: frozenset[str]
    """Every node to which the move would pay."""


class Consolidation:
    """Not journaled: after a restart the plan is made anew."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._moves: dict[str, Move] = {}
        self._next_save_ns: dict[str, int] = {}
        """By job on a rented node, going by the time between its last two checkpoints."""
        self._planned_ns = -REPLAN_NS

    @property
    def destinations(self) -> set[str]:
        return {node for move in self._moves.values() for node in move.nodes}

    @property
    def due_ns(self) -> int:
        return self._planned_ns + REPLAN_NS if self._moves or self._next_save_ns else NEVER

    def look_ahead(self, dry_run: DryRun, scale_up: ScaleUp) -> None:
        """Runs in a dry run that has placed all pending work, and leaves that as it was."""
        state, now = self._state, self._state.now
        if now < self.due_ns:
            return
        # No node is held for a job whose checkpoint is far off, or has failed to come.
        saves = {job: ns for job, ns in self._next_save_ns.items() if ns > now - REPLAN_NS}
        soon = {job for job, ns in saves.items() if ns < now + OVERLAP_NS}
        machines = [
            machine
            for machine in state.pools.machines.values()
            if all(each.workload in soon for each in work_on(state, machine) if _saves(each))
        ]
        self._moves = _Plan(dry_run, scale_up).vacate(machines)
        self._next_save_ns, self._planned_ns = saves, now

    def fetch_ahead(self) -> None:
        state = self._state
        if self._planned_ns != state.now:
            return
        jobs = [state.workloads[id_] for id_ in self._moves]
        state.data.wanted_ahead = {name for job in jobs for name in job.spec.data}
        awaited = state.data.wanted_ahead.union(*(key.data for key in state.pending.classes))
        for job in jobs:
            for info in filter(None, map(state.node_infos.get, self._moves[job.id].nodes)):
                if fetch := plan_fetch(state, job, info, lambda copy: copy.dataset in awaited):
                    order(state, fetch)

    def move(self, dry_run: DryRun, saved: Iterable[tuple[Allocation, int]]) -> None:
        """Takes those that have just saved, each with the time of its checkpoint before.

        Whoever saves first takes the room, which would else stand empty for the planned job.
        """
        state, pools = self._state, self._state.pools
        for each, last_ns in saved:
            machine, members = pools.machines.get(each.node), state.members(each.workload)
            if not (machine and machine.rent_micro and _is_running(members)):
                continue
            self._next_save_ns[each.workload] = 2 * each.saved_ns - last_ns
            if each.saved_ns < max(each.started_ns + MIN_AGE_NS, state.now - JUST_SAVED_NS):
                continue
            move = self._moves.pop(each.workload, None)
            if not (move := move or _Plan(dry_run).vacate([machine]).get(each.workload)):
                continue
            cause = "moved after a checkpoint, so that a rented node can go back"
            job, avoided = state.workloads[each.workload], state.nodes.keys() - move.allowed
            if dry_run.migrations.move_saved(job, cause, avoided):
                for left in filter(None, (pools.machines.get(member.node) for member in members)):
                    # Work would not have been moved for a node that then idles until its timeout.
                    if (pool := pools.by_name.get(left.pool)) and not work_on(state, left):
                        state.put(
                            replace(left, surplus_since_ns=state.now - pool.spec.idle_timeout)
                        )


class _Plan:
    def __init__(self, dry_run: DryRun, scale_up: ScaleUp | None = None) -> None:
        """Without `scale_up` it is for this moment, and counts on no new node and no fetch."""
        self._dry_run, self._scale_up, self._state = dry_run, scale_up, dry_run.state
        self._moves: dict[str, Move] = {}
        self._leaving, self._filling = set[str](), set[str]()
        self._hopeless: dict[Hashable, int] = {}
        """By kind of job, the longest stay for which no move was worth it."""

    def vacate(self, machines: Iterable[Machine]) -> dict[str, Move]:
        """By job, the moves that empty as many of these as is worth it, the emptiest first."""
        state, pools, last_try = self._state, self._state.pools, self._dry_run.tries + MAX_TRIES
        mark, untried, spare = state.mark(), dict(state.pending.untried), Counter[str]()
        for name, pool in pools.by_name.items():
            least = pool.spec.nodes.min
            spare[name] = len(in_service(pools, pool)) - least if least else len(pools.machines)
        rented = list(filter(self._could_go, machines))
        rented.sort(key=lambda m: (_gpus_in_use(state.node_infos[m.id]), -m.rent_micro, m.id))
        for machine in rented:
            is_due = spare[machine.pool] > 0 and machine.id not in self._filling
            if is_due and self._dry_run.tries < last_try and self._vacate(machine):
                spare[machine.pool] -= 1
        state.roll_back(mark)
        state.pending.untried = untried
        return self._moves

    def _could_go(self, machine: Machine) -> bool:
        info = self._state.node_infos.get(machine.id)
        if not (info and machine.rent_micro and machine.stage is MachineStage.JOINED):
            return False
        work = info.allocations.values()
        return bool(work) and not machine.together and all(map(self._could_leave, work))

    def _could_leave(self, allocation: Allocation) -> bool:
        job = self._state.workloads[allocation.workload]
        if job.is_service:
            return False
        if not _saves(allocation):
            return allocation.started_ns > self._state.now - YOUNG_NS
        members = self._state.members(job.id)
        pool = self._state.pools.by_name.get(self._state.nodes[allocation.node].pool)
        may_move = self._dry_run.migrations.may_move_saved(job) and checkpoints_follow(job, pool)
        return may_move and _is_running(members) and len(members) == job.spec.nodes.min

    def _vacate(self, machine: Machine) -> bool:
        state, info = self._state, self._state.node_infos[machine.id]
        mark, moves, requests = state.mark(), dict[str, Move](), list[Request]()
        hourly_micro, in_use = machine.rent_micro * max(machine.gpus, 1), _gpus_in_use(info)
        for each in sorted(filter(_saves, info.allocations.values()), key=_gpus, reverse=True):
            move = self._move(each, hourly_micro * _gpus(each) // in_use, requests)
            if move is None:
                state.roll_back(mark)
                return False
            moves[each.workload] = move
        for _, machines in requests:
            assert self._scale_up
            self._scale_up.keep(machines, f"a cheaper place for the work on {machine.id}")
        self._moves |= moves
        self._filling.update(node for move in moves.values() for node in move.nodes)
        self._leaving.add(machine.id)
        return True

    def _move(self, member: Allocation, hourly_micro: int, requests: list[Request]) -> Move | None:
        """`hourly_micro` is its part of its node's rent. New machines are added to `requests`."""
        state, job = self._state, self._state.workloads[member.workload]
        # A job is expected to run for as long again as it has run.
        stay_ns = min(state.now - member.started_ns, member.ends_ns - state.now, DAY)
        saving_micro, members = hourly_micro * stay_ns // HOUR, state.members(job.id)
        if self._hopeless.get(kind := (scheduling_key(job), hourly_micro), -1) >= stay_ns:
            return None
        allowed = frozenset(
            name
            for name, info in state.node_infos.items()
            if info.open and fits(info.planned, info.node.hardware, job.shape)
            if name not in self._leaving and all(name != each.node for each in members)
            if self._cost_micro(job, info, member, stay_ns) < saving_micro
        )

        def pays(quote: Quote) -> bool:
            rent_micro = quote.rent_micro + quote.hourly_micro * OVERLAP_NS // HOUR
            outlasts = quote.source.offer.ends_ns > state.now + YOUNG_NS
            is_safe = outlasts and checkpoints_follow(job, quote.source.pool)
            return is_safe and rent_micro + quote.transfer.price_micro < saving_micro

        nodes, quotes = list[str](), list[Quote]()
        if self._scale_up and not requests:
            quotes = self._scale_up.cheaper(job, state.nodes[member.node].rent_micro, stay_ns, pays)
        if quotes or len(allowed) >= len(members):
            for each in members:
                state.drop(each)
            with self._dry_run.avoiding(state.nodes.keys() - allowed):
                nodes = self._dry_run.schedule(job)
                if self._scale_up and quotes and not nodes:
                    nodes, requests[:] = self._scale_up.try_each(quotes, job)
        if not nodes:
            self._hopeless[kind] = stay_ns
        return Move(nodes, allowed.union(nodes)) if nodes else None

    def _cost_micro(self, job: Workload, info: NodeInfo, member: Allocation, stay_ns: int) -> int:
        """Of going to a node. Room costs nothing on one that is kept anyway, if it is no dearer."""
        state, node = self._state, info.node
        is_dearer = node.rent_micro > state.nodes[member.node].rent_micro
        if is_dearer or node.expires_ns < state.now + YOUNG_NS:
            return NEVER
        if not checkpoints_follow(job, state.pools.by_name.get(node.pool)):
            return NEVER
        if not self._scale_up and self._is_not_ready(job, info):
            return NEVER
        transfer = state.data.transfer(job.spec.data, info.labels.get(SITE_LABEL), node.id)
        hourly_micro = 0 if info.allocations else node.rent_micro * len(node.hardware.devices)
        rent_micro = hourly_micro * (stay_ns + OVERLAP_NS) // HOUR
        return NEVER if transfer is None else transfer.price_micro + rent_micro

    def _is_not_ready(self, job: Workload, info: NodeInfo) -> bool:
        """It lacks the job's data, or is fetching for a job that waits."""
        data, waiting = self._state.data, self._state.pending.classes
        coming = {copy.dataset for copy in data.unsettled.values() if copy.node == info.node.id}
        is_meant = coming and any(coming.intersection(key.data) for key in waiting)
        return bool(is_meant or data.lacking(job.spec.data, info))


def _saves(allocation: Allocation) -> bool:
    return allocation.saved_ns > allocation.started_ns


def _is_running(members: list[Allocation]) -> bool:
    return {member.stage for member in members} == {Stage.RUNNING}


def _gpus(allocation: Allocation) -> int:
    """Work without GPUs counts as one."""
    return max(len(allocation.devices), 1)


def _gpus_in_use(info: NodeInfo) -> int:
    return sum(map(_gpus, info.allocations.values()))
