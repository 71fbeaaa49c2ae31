"""How the ranks of a job agree on one step: they vote at every boundary.

Votes go over a gloo group of their own, and are counted one step later, so training never waits
for one. Ranks that stand by are in none of the job's collectives, so none of those times out.
"""

import atexit
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

STEP_PATIENCE = timedelta(minutes=2)
"""A rank that has not voted by then takes other steps than the rest, and voting ends."""
STANDING_PATIENCE = timedelta(days=365)
EXIT_PATIENCE = timedelta(seconds=2)


class Wishes(NamedTuple):
    """Those of one rank or, after a vote, of any."""

    hold: bool = False
    leave: bool = False


class Gang:
    def __init__(self) -> None:
        self._group: Any = None
        self._ballot: tuple[Any, Any] | None = None
        self.size = _world_size()
        self.obstacle = ""
        if self.size > 1:
            store = dist.PrefixStore("tidelane", dist.distributed_c10d._get_default_store())
            try:
                # Made directly, so that the job's own groups keep their names and their order.
                self._group = dist.ProcessGroupGloo(
                    store, dist.get_rank(), self.size, STEP_PATIENCE
                )
            except RuntimeError:
                self.obstacle = (
                    "its ranks did not meet over gloo. Each must take steps, and may need "
                    "GLOO_SOCKET_IFNAME to name a network that they share"
                )
            atexit.register(self._finish)

    @property
    def outgrown(self) -> bool:
        """Whether the program has made its process group only since its first step."""
        return self.size == 1 and _world_size() > 1

    def vote_in_passing(self, own: Wishes) -> Wishes:
        """The result of the last boundary's vote. Unless that calls a halt, a new one begins."""
        if self.size == 1:
            return own
        agreed = self._count(Wishes())
        if not any(agreed):
            self._cast(own, STEP_PATIENCE)
        # Without a vote a rank that paused would stall the rest, but one that must leave may.
        return agreed if self._group else Wishes(leave=own.leave)

    def vote(self, own: Wishes) -> Wishes:
        self._cast(own, STANDING_PATIENCE)
        return self._count(own)

    def _cast(self, own: Wishes, patience: timedelta) -> None:
        if self._group:
            options = dist.AllreduceOptions()
            options.reduceOp, options.timeout = dist.ReduceOp.MAX, patience
            votes = torch.tensor(own, dtype=torch.int32, device="cpu")
            self._ballot = self._group.allreduce([votes], options), votes

    def _count(self, otherwise: Wishes) -> Wishes:
        if self._ballot is None:
            return otherwise
        (work, votes), self._ballot = self._ballot, None
        try:
            work.wait()
        except RuntimeError:
            self._disband()
            return otherwise
        return Wishes(*map(bool, votes.tolist()))

    def _disband(self) -> None:
        self._group = None
        self.obstacle = "its ranks do not all take the same steps, or one of them has gone"

    def _finish(self) -> None:
        if self._ballot:
            with suppress(RuntimeError):
                self._ballot[0].wait(EXIT_PATIENCE)
            if self._ballot[0].is_completed():
                self._ballot = self._group = None


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
