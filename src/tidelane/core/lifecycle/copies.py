"""Ordering copies into a node's cache, and evicting them. What work is using always stays."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.data import nearest_first
from tidelane.core.state.node_info import NodeInfo
from tidelane.model.data import Copy, CopyStage
from tidelane.model.records import Allocation, Node, Workload
from tidelane.model.specs.dataset import SITE_LABEL
from tidelane.model.units import MINUTE

USE_NOTED_EVERY_NS = MINUTE


class Fetch(NamedTuple):
    """What brings all of a workload's data to one node. Empty if it is there or on its way."""

    ordered: list[Copy]
    evicted: list[Copy]


def plan_fetch(
    state: ClusterState, workload: Workload, info: NodeInfo, is_kept: Callable[[Copy], bool]
) -> Fetch | None:
    """None if its cache has no room, or every source has just failed at its site."""
    data, node, site = state.data, info.node.id, info.labels.get(SITE_LABEL)
    ordered = []
    for name in data.lacking(workload.spec.data, info):
        if data.has(node, name, CopyStage.FETCHING):
            continue
        if (dataset := data.datasets.get(name)) is None:
            return None
        keys = (
            k for k in nearest_first(dataset, site) if data.failures.retry_ns(k, site) <= state.now
        )
        if (key := next(keys, None)) is None:
            return None
        copy = Copy(f"{node}/{key}", node, name, key, dataset.size, CopyStage.FETCHING, state.now)
        if failed := data.copies.get(copy.id):
            copy = replace(copy, attempt=failed.attempt + 1, fault=failed.fault)
        ordered.append(copy)
    if not ordered:
        return Fetch([], [])
    others = [copy for copy in data.on_node(node) if all(copy.id != new.id for new in ordered)]
    excess = sum(copy.size_mib for copy in others + ordered) - info.node.hardware.cache_mib
    if excess <= 0:
        return Fetch(ordered, [])
    evicted, needed = [], in_use(state, info) | set(workload.spec.data)
    for copy in sorted(others, key=lambda copy: (copy.stage is CopyStage.READY, copy.used_ns)):
        is_spare = copy.stage is CopyStage.READY and copy.dataset not in needed
        if copy.stage is CopyStage.FAILED or (is_spare and not is_kept(copy)):
            evicted.append(copy)
            if (excess := excess - copy.size_mib) <= 0:
                return Fetch(ordered, evicted)
    return None


def order(state: ClusterState, fetch: Fetch) -> None:
    for copy in fetch.evicted:
        state.drop(copy)
    for copy in fetch.ordered:
        state.put(replace(copy, used_ns=state.now))


def in_use(state: ClusterState, info: NodeInfo) -> set[str]:
    """The data sets of all work on a node, be it nominated, asleep or stopping."""
    names = set[str]()
    for allocation in info.allocations.values():
        workload = state.workloads[allocation.workload]
        spec = workload.spec
        if allocation.version != workload.version:
            spec = next(
                (r.spec for r in workload.revisions if r.version == allocation.version), spec
            )
        names.update(spec.data)
    return names


def _fit_to_its_cache(state: ClusterState, info: NodeInfo) -> None:
    """A node may come back with a smaller one."""
    copies, needed = state.data.on_node(info.node.id), in_use(state, info)
    excess = sum(copy.size_mib for copy in copies) - info.node.hardware.cache_mib
    for copy in sorted(copies, key=lambda copy: copy.used_ns):
        if excess > 0 and copy.dataset not in needed:
            excess -= copy.size_mib
            state.drop(copy)


def tend_caches(state: ClusterState) -> None:
    """Note what has been used, and drop the copies that nothing will use."""
    data = state.data
    if not (data.copies and state.changes):
        return
    for left in [c.before for c in state.changes if not c.after and type(c.before) is Allocation]:
        names = workload.spec.data if (workload := state.workloads.get(left.workload)) else ()
        for copy in data.on_node(left.node) if names else ():
            if copy.dataset in names and state.now >= copy.used_ns + USE_NOTED_EVERY_NS:
                state.put(replace(copy, used_ns=state.now))
    for node in {c.after.id for c in state.changes if type(c.after) is Node} & state.nodes.keys():
        _fit_to_its_cache(state, state.node_infos[node])
    if not data.unsettled:
        return
    awaited = {name for key in state.pending.classes for name in key.data} | data.wanted_ahead
    for id_ in (*state.services, *state.elastic):
        awaited.update(state.workloads[id_].spec.data)
    for copy in list(data.unsettled.values()):
        is_wanted = data.is_current(copy) and copy.dataset in awaited
        if not is_wanted or data.has(copy.node, copy.dataset, CopyStage.READY):
            is_failed = copy.stage is CopyStage.FAILED
            if is_failed or copy.dataset not in in_use(state, state.node_infos[copy.node]):
                state.drop(copy)
