"""What nodes report of their caches."""

from msgspec.structs import replace

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.data import CopiesObserved, CopyStage


def on_copies_observed(event: CopiesObserved, state: ClusterState) -> None:
    for status in event.statuses:
        copy = state.data.copies.get(f"{event.node}/{status.key}")
        if copy is None or copy.attempt != status.attempt:
            continue
        state.data.done_mib[copy.id] = status.done_mib
        if status.stage is not copy.stage:
            fault = copy.fault if status.stage is CopyStage.FETCHING else status.fault
            state.put(replace(copy, stage=status.stage, since_ns=state.now, fault=fault))
