"""Refusing work that its queue could never hold, and a guarantee that it could never use."""

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import accepts
from tidelane.model.errors import Problem, Refused
from tidelane.model.shape import shape_of
from tidelane.model.specs.queue import ANY_MODEL, QueueSpec
from tidelane.model.specs.workloads import JobSpec, WorkloadSpec
from tidelane.model.units import format_milli


def check_guarantee(spec: QueueSpec) -> None:
    totals = {**spec.guarantee, ANY_MODEL: sum(spec.guarantee.values())}
    for model, limit in spec.limit.items():
        if (milli := totals.get(model, 0)) > limit:
            gpus = "GPUs" if model == ANY_MODEL else f"{model} GPUs"
            message = (
                f"it is {format_milli(milli)} {gpus}, and the queue's limit is "
                f"{format_milli(limit)}. Lower the guarantee, or raise the limit."
            )
            raise Refused(Problem(message, "guarantee"))


def check_quota(state: ClusterState, spec: WorkloadSpec, admin: bool) -> None:
    queue = state.queues[spec.queue]
    if not queue.limited and (admin or spec.preemption != "never"):
        return
    shape = shape_of(spec)
    milli = shape.gpus * shape.milli * (spec.nodes.min if isinstance(spec, JobSpec) else 1)
    for account in (account for above in queue.path for account in above.accounts):
        only_this = shape.models and all(accepts((account.model,), m) for m in shape.models)
        if milli > account.limit and (account.model == ANY_MODEL or only_this):
            message = (
                f"it needs {format_milli(milli)} GPUs, and queue {account.queue} has a limit of "
                f"{format_milli(account.limit)}. Ask for fewer, or use another queue."
            )
            raise Refused(Problem(message, "gpu"))
    guarantee = max(account.guarantee for account in queue.accounts)
    if spec.preemption == "never" and not admin and max(milli, 1) > guarantee:
        message = (
            f'"never" needs an admin, or a guarantee that covers the work; queue {queue.name} is '
            f'guaranteed {format_milli(guarantee)} GPUs. Write "evict", or leave it out.'
        )
        raise Refused(Problem(message, "preemption"))
