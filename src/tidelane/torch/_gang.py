"""How the ranks of a job agree on one boundary at which to stop.

A thread in each rank votes over a gloo group of their own, so training never waits for a vote, and
a rank may be as slow as it likes. When any rank wishes to stop, each names the next boundary that
it has not passed, and all run on to the furthest of those. Ranks that stand there are in none of
the job's collectives, so none of those times out.
"""

import atexit
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tidelane.torch._boundaries import Position

VOTE_EVERY_S = 0.05
ROLL_CALL_EVERY_S = 0.005
JOIN_PATIENCE = timedelta(minutes=2)
VOTE_PATIENCE = timedelta(days=365)
MID_STEP_PATIENCE_S = 3.0
"""A rank that has not come by then may be waiting for those that stand, as in a pipeline."""
STEP_PATIENCE_S = 120.0
EXIT_PATIENCE_S = 2.0
MAX_STEPS_AHEAD = 32
"""Over NCCL a rank's host runs ahead of its GPU, until the queue of launches is full."""
_PASS_BITS = 24
_UNEVEN = "its ranks do not all take the same steps"


class Wishes(NamedTuple):
    """Those of one rank or, after a vote, of any."""

    hold: bool = False
    leave: bool = False
    offloaded: bool = False


class _DisbandedError(Exception):
    """A rank has ended."""


class Gang:
    def __init__(self, wishes: Callable[[], Wishes], position: Position) -> None:
        self._wishes = wishes
        self._group: Any = None
        self.size = _world_size()
        self.obstacle = ""
        self.meets_mid_step = True
        self._changed = threading.Condition()
        self._passed, self._upcoming = position, position.step_end
        self._deciding = self._met = self._exiting = False
        self._target: Position | None = None
        self._standing_at: Position | None = None
        if self.size > 1:
            self._form()

    @property
    def outgrown(self) -> bool:
        """Whether the program has made its process group only since its first step."""
        return self.size == 1 and _world_size() > 1

    def stops_at(self, position: Position, upcoming: Position) -> bool:
        """Call it at each boundary. If true, all ranks are here, and may `vote` until `go_on`."""
        if self.size == 1 or self.obstacle:
            own, wanted = self._wishes(), self._upcoming
            self._passed, self._upcoming = position, upcoming
            # Without a vote a rank that paused would stall the rest, but one that must leave may.
            holds = own.hold and self.size == 1 and position >= wanted
            return holds or (own.leave and not position.passes)
        with self._changed:
            try:
                while not self._met and self._must_wait_at(position):
                    self._standing_at = position
                    self._changed.wait()
            finally:
                self._standing_at = None
            self._passed, self._upcoming = position, upcoming
            return self._met

    def vote(self, own: Wishes) -> Wishes:
        try:
            return Wishes(*map(bool, self._max(*own))) if self._met else own
        except _DisbandedError:
            return own

    def go_on(self) -> None:
        with self._changed:
            self._met, self._target = False, None
            self._changed.notify_all()

    def carry_cpu_collectives(self) -> None:
        """NCCL takes no CPU tensors. Lend our group to the job's default one for those."""
        world, cpu = dist.group.WORLD if dist.is_available() else None, torch.device("cpu")
        if world and cpu not in world._device_types and (self._group or self.size == 1):
            gloo = self._group or dist.ProcessGroupGloo(dist.HashStore(), 0, 1, JOIN_PATIENCE)
            world._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, gloo)

    def _must_wait_at(self, position: Position) -> bool:
        return self._deciding or (self._target is not None and position >= self._target)

    def _form(self) -> None:
        store = dist.PrefixStore("tidelane", dist.distributed_c10d._get_default_store())
        try:
            # Made directly, so that the job's own groups keep their names and their order.
            self._group = dist.ProcessGroupGloo(store, dist.get_rank(), self.size, JOIN_PATIENCE)
        except RuntimeError:
            self.obstacle = (
                "its ranks did not meet over gloo. Each must take steps, and may need "
                "GLOO_SOCKET_IFNAME to name a network that they share"
            )
            return
        self._voter = threading.Thread(target=self._keep_voting, name="tidelane gang", daemon=True)
        self._voter.start()
        atexit.register(self._finish)

    def _keep_voting(self) -> None:
        try:
            while True:
                own, steps = self._wishes(), self._passed.steps
                hold, leave, most, least = self._poll(own.hold, own.leave, steps, -steps)
                self.obstacle = _UNEVEN if most > -least * 3 // 2 + MAX_STEPS_AHEAD else ""
                if (hold or leave) and not self.obstacle and not self._meet(mid_step=not leave):
                    self._meet(mid_step=False)
                time.sleep(VOTE_EVERY_S)
        except _DisbandedError:
            self.obstacle = "one of its ranks has ended"
            self._aim_at(None)

    def _meet(self, mid_step: bool) -> bool:
        """Returns whether that settled it: the ranks have met and parted, or need not meet."""
        with self._changed:
            self._deciding = True
            own = self._upcoming if mid_step else self._passed.step_end
        target = _decode(*self._max(_encode(own)))
        self._aim_at(target)
        met = self._await_all(MID_STEP_PATIENCE_S if target.passes else STEP_PATIENCE_S)
        if met is not None and target.passes:
            self.meets_mid_step = met
        if not met:
            self._aim_at(None)
            return met is None
        with self._changed:
            self._met = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._met or self._exiting)
            if self._met:  # The group may be in the program's hands, so cast no further vote.
                raise _DisbandedError
        return True

    def _await_all(self, patience_s: float) -> bool | None:
        """Whether all ranks came to one boundary. None if they no longer wish to stop."""
        deadline_s = time.monotonic() + patience_s
        while True:
            here, now_s = self._standing_at, time.monotonic()
            if here is None or not self._must_wait_at(here):
                here, deadline_s = None, now_s + patience_s
            code = _encode(here or Position())
            wanted, missing, impatient, furthest, nearest = self._poll(
                any(self._wishes()), here is None, now_s > deadline_s, code, -code
            )
            if not wanted:
                return None
            if impatient or not missing:
                return not missing and furthest == -nearest
            time.sleep(ROLL_CALL_EVERY_S)

    def _aim_at(self, target: Position | None) -> None:
        with self._changed:
            self._deciding, self._target = False, target
            self._changed.notify_all()

    def _poll(self, *values: int) -> list[int]:
        """A vote that also ends the voting, in all ranks at once, when one of them exits."""
        exiting, *agreed = self._max(self._exiting, *values)
        if exiting:
            raise _DisbandedError
        return agreed

    def _max(self, *values: int) -> list[int]:
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp.MAX, VOTE_PATIENCE
        votes = torch.tensor(values, dtype=torch.int64, device="cpu")
        try:
            self._group.allreduce([votes], options).wait()
        except RuntimeError as error:
            raise _DisbandedError from error
        return list(votes.tolist())

    def _finish(self) -> None:
        """A thread that comes back from gloo while Python shuts down aborts the process."""
        if self._voter.is_alive():
            with self._changed:
                self._exiting = True
                self._changed.notify_all()
            self._voter.join(EXIT_PATIENCE_S)


def _encode(position: Position) -> int:
    return position.steps << _PASS_BITS | position.passes


def _decode(code: int) -> Position:
    return Position(*divmod(code, 1 << _PASS_BITS))


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
