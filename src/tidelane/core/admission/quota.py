"""Refusing work that its queue could never hold, and a guarantee that it could never use."""

from tidelane.core.quota.limits import unit_of
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.queues import QuotaAccount
from tidelane.core.state.resources import counts_as
from tidelane.model.errors import Problem, Refused
from tidelane.model.shape import Shape
from tidelane.model.specs.queue import ANY_MODEL, CPU, MEMORY, QueueSpec, format_quota
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.model.units import NEVER, format_milli


def check_guarantee(state: ClusterState, spec: QueueSpec) -> None:
    gpus = sum(amount for key, amount in spec.guarantee.items() if state.capacity.counts_gpus(key))
    for key, limit in spec.limit.items():
        if (amount := gpus if key == ANY_MODEL else spec.guarantee.get(key, 0)) > limit:
            message = (
                f"it is {format_quota(key, amount)} {unit_of(state, key)}, and the queue's limit "
                f"is {format_quota(key, limit)}. Lower the guarantee, or raise the limit."
            )
            raise Refused(Problem(message, "guarantee"))


def check_quota(state: ClusterState, spec: WorkloadSpec, shape: Shape, admin: bool) -> None:
    queue = state.queues[spec.queue]
    if not queue.limited and (admin or spec.preemption != "never"):
        return
    members = spec.nodes.min
    # With no model named, only the accounts that count on every model are charged.
    charge = queue.charge(shape, "", shape.gpus * shape.milli)
    for account, amount in charge.limited:
        _check_limit(state, account, amount * members)
    for account in (a for above in queue.path for a in above.accounts) if shape.models else ():
        if all(counts_as(account.resource, model) for model in shape.models):
            _check_limit(state, account, shape.gpus * shape.milli * members)
    if spec.preemption == "never" and not admin:
        gpus = max(a.guarantee for a in queue.accounts if state.capacity.counts_gpus(a.resource))
        covered = max(shape.gpus * shape.milli * members, 1) <= gpus
        if not shape.gpus and (debits := charge.guaranteed.get(queue.name)):
            covered = all(amount * members <= account.guarantee for account, amount in debits)
        if not covered:
            message = (
                f'"never" needs an admin, or a guarantee that covers the work; queue {queue.name} '
                f'is guaranteed {format_milli(gpus)} GPUs. Write "evict", or leave it out.'
            )
            raise Refused(Problem(message, "preemption"))


def _check_limit(state: ClusterState, account: QuotaAccount, amount: int) -> None:
    if account.limit != NEVER and amount > account.limit:
        key = account.resource
        message = (
            f"it needs {format_quota(key, amount)} {unit_of(state, key)}, and queue "
            f"{account.queue} has a limit of {format_quota(key, account.limit)}. "
            "Ask for less, or use another queue."
        )
        other = key if key in (CPU, MEMORY) else "resources"
        raise Refused(Problem(message, "gpu" if state.capacity.counts_gpus(key) else other))
