"""The table from events to their handlers."""

from functools import singledispatch

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import Answer
from tidelane.model.events import Event


@singledispatch
def handle(event: Event, state: ClusterState) -> Answer:
    """Apply one event. A handler that raises `TidelaneError` is rolled back."""
    raise TypeError(f"no handler is registered for {type(event).__name__}")
