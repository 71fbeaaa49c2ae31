"""What nodes report of their caches."""

from msgspec.structs import replace

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.data import CopiesObserved, CopyStage
from tidelane.model.specs.dataset import SITE_LABEL


def on_copies_observed(event: CopiesObserved, state: ClusterState) -> None:
    for status in event.statuses:
        copy = state.data.copies.get(f"{event.node}/{status.key}")
        if copy is None or copy.attempt != status.attempt:
            continue
        if status.stage is CopyStage.FETCHING:
            state.data.done_mib[copy.id] = status.done_mib
        if status.stage is copy.stage:
            continue
        copy = state.put(replace(copy, stage=status.stage, since_ns=state.now, fault=status.fault))
        site = state.node_infos[copy.node].labels.get(SITE_LABEL)
        if copy.stage is CopyStage.READY:
            state.data.failures.worked(copy, site)
        elif copy.stage is CopyStage.FAILED:
            retry_ns = state.data.failures.failed(copy, site, state.now)
            state.set_alarm(f"fetch {copy.key} at {site}", retry_ns, schedules=True)
