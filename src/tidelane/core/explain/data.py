"""Why work waits for its data, and where the copies of each data set are."""

from collections import Counter

from tidelane.core.lifecycle.copies import in_use
from tidelane.core.placement.feasibility import selector_of
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import Cause
from tidelane.core.state.resources import fits
from tidelane.model.data import Copy, CopyStage
from tidelane.model.data_views import CopyView, DatasetView, SourceView
from tidelane.model.records import Workload
from tidelane.model.specs.dataset import SITE_LABEL
from tidelane.model.specs.money import MICRO
from tidelane.model.units import counted, format_size

Words = tuple[str, tuple[str, ...]]
"""A reason and its remedies."""

_MORE_CACHE = 'Give nodes more room with "tidelane agent --cache-size", or "cache" in a node spec.'
_MEND = ("Mend the source, or the dataset's spec. The fetch is tried again.",)


def _failed_fetch(state: ClusterState, workload: Workload) -> Words | None:
    """For work without nodes: the last one may have gone back because it could not fetch."""
    names = workload.spec.data
    failure = state.data.failure_of(names)
    is_nowhere = failure and not state.data.nodes_with_all(names, CopyStage.READY)
    return (failure, _MEND) if is_nowhere else None


def wait_for_data(state: ClusterState, workload: Workload, cause: Cause | None) -> Words | None:
    """None if data is not what it waits for."""
    data, names = state.data, workload.spec.data
    if names and cause is Cause.UNSCHEDULABLE:
        return _failed_fetch(state, workload)
    if not names or cause not in (Cause.DATA, Cause.NO_ROOM):
        return None
    if fetching := list(filter(data.is_moving, data.fetching(workload))):
        return _fetching(state, fetching), ()
    selector, shape = selector_of(state, workload), workload.shape
    infos = [info for info in state.node_infos.values() if info.open and info.matches(selector)]
    infos = [info for info in infos if fits(info.empty, info.node.hardware, shape)]
    lacking = [info for info in infos if data.lacking(names, info)]
    if not lacking or (cause is Cause.NO_ROOM and not any(info.holds(shape) for info in lacking)):
        return None
    if failure := data.failure_of(names):
        return failure, _MEND
    listed = ", ".join(names)
    if sum(data.fits_in_cache(names, info) for info in infos) < workload.spec.nodes.min:
        best = max(lacking, key=lambda info: info.node.hardware.cache_mib)
        room = best.node.hardware.cache_mib
        has = f"the largest has {format_size(room)}" if room else "the nodes that suit it have none"
        needed = format_size(data.cached_mib(names, best))
        return f"its data ({listed}) needs {needed} of a node's cache, and {has}", (_MORE_CACHE,)
    if any(info.holds(shape) for info in lacking):
        reason = "the nodes with free GPUs have their caches full, or are meant for jobs ahead"
        return f"it waits to fetch its data ({listed}): {reason}", (_MORE_CACHE,)
    return f"its GPUs are not free, and its data ({listed}) is fetched when its turn is near", ()


def _fetching(state: ClusterState, copies: list[Copy]) -> str:
    names = ", ".join(dict.fromkeys(copy.dataset for copy in copies))
    nodes = list(dict.fromkeys(copy.node for copy in copies))
    where = nodes[0] if len(nodes) == 1 else counted(len(nodes), "node")
    done = sum(state.data.done_mib.get(copy.id, 0) for copy in copies)
    part = done / sum(copy.size_mib for copy in copies)
    return f"waiting for its data: {names} is being fetched to {where} ({part:.0%})"


def dataset_views(state: ClusterState) -> list[DatasetView]:
    active = (workload for workload in state.workloads.values() if not workload.outcome)
    readers = Counter(name for workload in active for name in workload.spec.data)
    return [
        DatasetView(
            name,
            spec.size,
            spec.version,
            list(spec.sites),
            [SourceView(each.location, each.site, each.price / MICRO) for each in spec.sources],
            readers[name],
            sorted(
                (_copy_view(state, c) for c in state.data.of_dataset(name)), key=lambda c: c.node
            ),
        )
        for name, spec in sorted(state.data.datasets.items())
    ]


def _copy_view(state: ClusterState, copy: Copy) -> CopyView:
    info, is_ready = state.node_infos[copy.node], copy.stage is CopyStage.READY
    source = state.data.datasets[copy.dataset].by_key.get(copy.key)
    return CopyView(
        node=copy.node,
        site=info.labels.get(SITE_LABEL),
        state=copy.stage,
        source=source.location if source else None,
        size_mib=copy.size_mib,
        done_mib=copy.size_mib if is_ready else state.data.done_mib.get(copy.id, 0),
        in_use=is_ready and copy.dataset in in_use(state, info),
        stale=source is None,
        reason=copy.fault,
    )
