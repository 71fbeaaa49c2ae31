"""What a queue has borrowed, and what it may take back."""

from collections.abc import Mapping

from tidelane.core.state.queues import Queue
from tidelane.model.units import NEVER


def branches(a: Queue, b: Queue) -> tuple[list[Queue], list[Queue]]:
    """The paths of two queues below the point where they part."""
    shared = sum(x is y for x, y in zip(a.path, b.path, strict=False))
    # Work in a parent queue itself stands beside its children like a child without a guarantee.
    return a.path[shared:], b.path[shared:]


def borrowed(branch: list[Queue], model: str, online: bool, taken: Mapping[str, int]) -> int:
    """Milli-GPUs, beyond those `taken`, until a queue of the branch is down to its guarantee."""
    return min(
        (
            account.against_guarantee(online) - taken.get(queue.name, 0) - account.guarantee
            for queue in branch
            for account in queue.accounts
            if account.guarantee and account.covers(model)
        ),
        default=NEVER,
    )


def is_owed(branch: list[Queue], model: str, milli: int, online: bool) -> bool:
    """Whether this much more stays within the guarantee of the branch as a whole."""
    return bool(milli and branch) and any(
        account.covers(model) and account.against_guarantee(online) + milli <= account.guarantee
        for account in branch[0].accounts
    )
