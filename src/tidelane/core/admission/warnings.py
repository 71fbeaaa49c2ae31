"""What a spec may say, but is more likely a mistake."""

import re
from collections.abc import Iterator
from itertools import islice

from tidelane.core.admission.advance_reservations import reservation_warnings
from tidelane.core.lifecycle.grace import max_grace_ns
from tidelane.core.quota.fair_share import guaranteed_gpus
from tidelane.core.quota.limits import unit_of
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.services.rollouts import canary_percent, must_cause_gap
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import accepts, counts_as
from tidelane.model.records import Workload
from tidelane.model.servers import SLEEP_FLAGS, lacking
from tidelane.model.shape import shape_of
from tidelane.model.specs.base import Spec
from tidelane.model.specs.health_check import HealthCheckSpec
from tidelane.model.specs.node import NodeSpec
from tidelane.model.specs.queue import ANY_MODEL, MEMORY, QueueSpec, format_quota
from tidelane.model.specs.reservation import ReservationSpec
from tidelane.model.specs.workloads import JobSpec, WorkloadSpec
from tidelane.model.units import roughly


def warnings_for(state: ClusterState, spec: Spec) -> list[str]:
    """Asked once all the specs of a request are in place."""
    if isinstance(spec, QueueSpec):
        return [*_unknown_models(state, spec), *_guarantees_beyond_limits(state, spec)]
    if isinstance(spec, ReservationSpec):
        return list(reservation_warnings(state, spec))
    if isinstance(spec, HealthCheckSpec) and _matches_no_node(state, spec):
        return ['no node matches its "selector" now. Those that join later and match will run it.']
    if isinstance(spec, NodeSpec):
        return sorted(_contradictions(state, spec))[:1]
    if isinstance(spec, WorkloadSpec) and spec.offload == "driver" and _has_several_gpus(spec):
        return ['"offload: driver" moves only work on one GPU, so this will be evicted instead.']
    if isinstance(spec, WorkloadSpec) and (flags := _missing_sleep_flags(spec)):
        return [f'with "offload: {spec.offload}" {lacking(flags)}, or it cannot sleep.']
    if isinstance(spec, JobSpec):
        unknown = (n for n in (*spec.node_list, *spec.exclude_nodes) if n not in state.nodes)
        return [
            f'no node "{name}" has joined. See "tidelane nodes".' for name in islice(unknown, 3)
        ]
    return []


def grace_warnings(state: ClusterState, spec: Spec, by_admin: bool) -> list[str]:
    if not isinstance(spec, WorkloadSpec) or "grace" not in spec.model_fields_set:
        return []
    if spec.grace <= (max_ns := max_grace_ns(state, spec.queue, by_admin)):
        return []
    return [
        f"queue {spec.queue} allows a grace of at most {roughly(max_ns)}, so it gets that. "
        'An admin can raise the queue\'s "max_grace".'
    ]


def gap_warnings(scheduler: Scheduler, service: Workload) -> list[str]:
    """Asked when a service has just been given another revision."""
    if not must_cause_gap(scheduler, service):
        return []
    canary = ", and there is no canary" if canary_percent(service) else ""
    return [
        f"this update causes a gap: a new replica of {service.name} can start only when the last "
        f"old one has stopped{canary}. Requests wait up to "
        f"{roughly(service.service.queue_timeout)} for it. Make room for one more replica to "
        "avoid that."
    ]


def _missing_sleep_flags(spec: WorkloadSpec) -> list[str]:
    """Only where the command shows them. The node checks the server however it was started."""
    line = (spec.run if isinstance(spec.run, str) else " ".join(spec.run or ())).replace("_", "-")
    if not re.search(rf"\b{spec.offload}( serve|\.launch-server|\.entrypoints)", line):
        return []
    if "--config" in line or "$" in re.sub(r"\$\{?PORT\b", "", line):
        return []
    return [flag for flag in SLEEP_FLAGS.get(spec.offload, ()) if flag not in line]


def _matches_no_node(state: ClusterState, check: HealthCheckSpec) -> bool:
    terms = tuple(check.selector.items())
    return bool(terms) and not any(info.matches(terms) for info in state.node_infos.values())


def _has_several_gpus(spec: WorkloadSpec) -> bool:
    return shape_of(spec).gpus > 1 or spec.nodes.max > 1


def _unknown_models(state: ClusterState, spec: QueueSpec) -> Iterator[str]:
    present = sorted(state.capacity.card_mib)
    known = ", ".join([*present, *sorted(name.lower() for name in +state.capacity.resources)])
    for key in filter(state.capacity.counts_gpus, dict.fromkeys((*spec.guarantee, *spec.limit))):
        if key == MEMORY.upper():
            yield 'memory has no unit, so it limits nothing. Write a size such as "memory: 2TiB".'
        elif present and key != ANY_MODEL and not any(counts_as(key, m) for m in present):
            yield f"no node has a GPU model or a resource named {key} now. There are: {known}."


def _guarantees_beyond_limits(state: ClusterState, spec: QueueSpec) -> Iterator[str]:
    for queue in state.queues[spec.name].path:
        for account in queue.accounts:
            key = account.resource
            amount = guaranteed_gpus(state, queue) if key == ANY_MODEL else account.guarantee
            if amount > account.limit:
                yield (
                    f"the queues below {queue.name} are guaranteed {format_quota(key, amount)} "
                    f"{unit_of(state, key)}, and its limit is {format_quota(key, account.limit)}. "
                    "They cannot all be met at once."
                )


def _contradictions(state: ClusterState, spec: NodeSpec) -> Iterator[str]:
    for name in state.nodes.keys() & spec.node_names():
        gpu, found = spec.gpu, state.nodes[name].found.devices
        if gpu and found and not (len(found) == gpu.count and accepts(gpu.models, found[0].model)):
            yield (
                f"the agent of {name} reports {found[0].model}:{len(found)}, "
                'which counts instead of the "gpu" given here.'
            )
