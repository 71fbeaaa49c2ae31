"""The rules that always hold, checked from the records alone and not through the core's indexes."""

from collections import Counter

from tidelane.core.status import status_of
from tidelane.model.shape import Sharing
from tidelane.model.states import TERMS


def check_rules(state):
    _nothing_is_handed_out_twice(state)
    for workload in state.workloads.values():
        if not workload.is_service:
            _a_job_runs_once_and_starts_whole(state, workload)
        condition, reason = status_of(state, workload)
        assert reason or condition != "pending", f"{workload.name} waits without a reason"


def _nothing_is_handed_out_twice(state):
    used, capacity = Counter(), {}

    def use(what, amount, most):
        used[what] += amount
        capacity[what] = most

    for a in state.allocations.values():
        hardware, hold = state.nodes[a.node].hardware, TERMS[a.stage].now
        for index in a.devices:
            card_mib = hardware.devices[index].memory_mib
            milli, mib = a.shape.share_of(card_mib)
            use((a.node, index, "memory"), mib * hold.gpu_memory, card_mib)
            for plane in (Sharing.YIELDS, Sharing.BURSTS):
                if a.shape.sharing in (plane, Sharing.SOLE):
                    use((a.node, index, plane), milli * hold.compute, 1000)
        use((a.node, "cpu"), a.shape.cpu_milli * hold.host, hardware.cpu_milli)
        use((a.node, "memory"), a.shape.memory_mib * hold.host, hardware.memory_mib)
        for name, count in a.shape.resources:
            use((a.node, name), count * hold.host, dict(hardware.resources).get(name, 0))
    over = {what: amount for what, amount in used.items() if amount > capacity[what]}
    assert not over, f"handed out beyond capacity: {over}"


def _a_job_runs_once_and_starts_whole(state, job):
    members = state.members(job.id)
    assert len({m.rank for m in members}) == len({m.node for m in members}) == len(members)
    assert all(m.size >= job.job.nodes.least for m in members)
    if fresh := [m for m in members if m.stage == "reserved"]:
        others = len(members) - len(fresh)
        assert others >= job.job.nodes.least or not others, f"{job.name} started in part"
