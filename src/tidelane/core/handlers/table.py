"""Every kind of event, and its handler. A handler that raises `TidelaneError` is rolled back."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tidelane.core.handlers import (
    applying,
    data,
    editing,
    hosting,
    nodes,
    observations,
    pools,
    services,
    workloads,
)
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import Answer
from tidelane.model.data import CopiesObserved
from tidelane.model.events import (
    Apply,
    Cancel,
    CancelMany,
    DemandSeen,
    Drain,
    Edit,
    Event,
    Measured,
    NodeChecked,
    NodeGone,
    NodeJoined,
    NodeSilent,
    NotificationDone,
    Observed,
    RunReviewed,
    SetAdmissionHolds,
    SetHeld,
    SetOnHold,
    SetRestoring,
    TokensRevoked,
    Undeclare,
    UndoRollout,
    Undrain,
    WarningDelivered,
)
from tidelane.model.fleet import InventoryListed, PoolFailed, Requested, ReturnFailed
from tidelane.model.forecasts import Forecast
from tidelane.model.hosting import Disrupted, NodeDescribed, NodesExcluded

Handlers = dict[type[Event], Callable[[Any, ClusterState], Answer]]

_HANDLERS: Handlers = {
    Undeclare: applying.on_undeclare,
    CopiesObserved: data.on_copies_observed,
    SetOnHold: editing.on_set_on_hold,
    Edit: editing.on_edit,
    RunReviewed: editing.on_run_reviewed,
    NodeDescribed: hosting.on_node_described,
    NodesExcluded: hosting.on_nodes_excluded,
    Disrupted: hosting.on_disrupted,
    NodeJoined: nodes.on_node_joined,
    NodeSilent: nodes.on_node_silent,
    NodeGone: nodes.on_node_gone,
    NodeChecked: nodes.on_node_checked,
    Drain: nodes.on_drain,
    Undrain: nodes.on_undrain,
    Observed: observations.on_observed,
    Measured: observations.on_measured,
    WarningDelivered: observations.on_warning_delivered,
    InventoryListed: pools.on_inventory_listed,
    PoolFailed: pools.on_pool_failed,
    Requested: pools.on_requested,
    ReturnFailed: pools.on_return_failed,
    DemandSeen: services.on_demand_seen,
    Forecast: services.on_forecast,
    Cancel: workloads.on_cancel,
    CancelMany: workloads.on_cancel_many,
    NotificationDone: workloads.on_notification_done,
    SetHeld: workloads.on_set_held,
    TokensRevoked: workloads.on_tokens_revoked,
    SetRestoring: workloads.on_set_restoring,
    SetAdmissionHolds: workloads.on_set_admission_holds,
}


def handlers_with(scheduler: Scheduler) -> Handlers:
    """Those that update a service try the scheduler, to warn of a gap."""
    return _HANDLERS | {
        Apply: partial(applying.on_apply, scheduler),
        UndoRollout: partial(applying.on_undo_rollout, scheduler),
    }
