"""Whether offline work should wait for a pool's node and not evict others."""

from tidelane.core.placement.feasibility import selector_of
from tidelane.core.provisioning.offers import expected
from tidelane.core.provisioning.unschedulable import may_rent
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pools import Pool, Pools
from tidelane.core.state.resources import all_free, fits
from tidelane.model.fleet import MachineStage
from tidelane.model.records import Workload
from tidelane.model.specs.node_choice import satisfies


def rents_instead(state: ClusterState, workload: Workload, lost_gpu_ns: int) -> bool:
    """Its victims would need a node as well, so the price is paid either way.

    What differs is the work that they lose, against the time that it waits.
    """
    pools = state.pools
    if not pools.by_name or workload.spec.tier == "online" or workload.is_service:
        return False
    gpus = max(workload.shape.gpus, 1) * workload.job.nodes.min
    for pool in pools.by_name.values():
        # A node that is late is not waited for any longer.
        until_ns = workload.submitted_ns + 2 * pool.spec.lead_time
        worth_it = lost_gpu_ns > pool.spec.lead_time * gpus and state.now < until_ns
        if worth_it and _could_provide(state, pools, pool, workload):
            state.set_alarm(f"evict for {workload.id}", until_ns, schedules=True)
            return True
    return False


def _could_provide(state: ClusterState, pools: Pools, pool: Pool, job: Workload) -> bool:
    spec = pool.spec
    if pool.failure or spec.online_only or spec.patience or not may_rent(state, job):
        return False
    machines = pools.machines_of(spec.name)
    coming = sum(m.stage in (MachineStage.REQUESTED, MachineStage.STARTING) for m in machines)
    if len(machines) - coming + job.job.nodes.min > spec.nodes.max:
        return False
    for offer in pool.offers or ():
        idle = [
            n for n in offer.nodes or () if not (n in state.node_infos and state.node_infos[n].open)
        ]
        used_up = (
            offer.prepaid and pools.prepaid_left(spec.name, offer) + coming < job.job.nodes.min
        )
        if (offer.nodes is None or idle) and not used_up and pool.may_ask_for(offer, state.now):
            hardware = expected(state, pool, offer, idle[0] if idle else "")
            labels = {"pool": spec.name, **dict(hardware.labels)}
            suits = all(satisfies(labels, key, value) for key, value in selector_of(state, job))
            if suits and fits(all_free(hardware), hardware, job.shape):
                return True
    return False
