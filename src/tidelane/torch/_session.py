"""When an attached process gives way: a job at a boundary, a replica between requests."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tidelane.torch import _boundaries, _exports
from tidelane.torch._agent_client import OFFLOAD, RUN, AgentClient
from tidelane.torch._boundaries import Progress
from tidelane.torch._checkpoint_report import saved
from tidelane.torch._gang import VOTE_EVERY_S, Gang, Wishes
from tidelane.torch._idle import await_idle
from tidelane.torch._mover import Mover
from tidelane.torch._pacing import Pacer, mark_on_gpu

DISCOVER_EVERY_STEPS = 1024
NOTABLE_CHANGE = 0.2
"""Each report of the wait for a boundary reaches the server, so a smaller change is not told."""
SIGNAL_PATIENCE_S = 2.0
TERMINATED = 128 + signal.SIGTERM


class Session:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._is_replica = "TIDELANE_REPLICA" in os.environ
        self._save: Callable[[], object] | None = None
        self._marks_steps = self._terminated = self._leaving = False
        self._pacer = Pacer(mark_on_gpu)
        self._inherited: list[object] = []
        self._begin()
        os.register_at_fork(after_in_child=self._forked)
        _boundaries.watch(self._after_backward, self._after_optimizer)
        _exports.watch()
        # With several GPUs it is not yet known which are this process's. Its memory will tell.
        if "," not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
            torch.cuda._lazy_call(lambda: self._mover.cap.apply([0]))

    def save_on_the_way_out(self, save: Callable[[], object]) -> None:
        self._save = save
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def marked_boundary(self) -> None:
        """A program that marks its steps has said where it may be stopped, and that stands."""
        self._marks_steps = self._progress.whole_steps_only = True
        self._end_of_step()

    def _begin(self) -> None:
        """A job's process is heard from at its first step, so launchers and loaders never are."""
        self._agent = AgentClient(self._folder, self._ordered)
        self._mover = Mover(self._agent)
        self._news = threading.Event()
        self._gang: Gang | None = None
        self._progress = Progress()
        self._training_thread = threading.get_ident()
        self._told_wait_s, self._told_obstacle = 0.0, ""
        if self._is_replica:
            self._agent.open()

    def _forked(self) -> None:
        self._agent.let_go()
        # Freeing these would wait for gloo's threads and unmap buffers, and a child has neither.
        self._inherited += self._gang, self._mover
        if self._save:
            self._save = None
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._begin()

    def _ordered(self) -> None:
        self._mover.keep_to_grant()
        if not self._is_replica:
            self._news.set()
            return
        # Its first order comes when it is ready, and its goal stays while it has a request.
        if not self._news.is_set():
            self._news.set()
            self._mover.look_around()
        if self._agent.goal == OFFLOAD and self._mover.reached != OFFLOAD:
            await_idle()
        self._mover.obey()

    def _on_sigterm(self, *_: Any) -> None:
        self._terminated = True

    def _after_optimizer(self) -> None:
        if not self._marks_steps:
            self._end_of_step()

    def _after_backward(self) -> None:
        if self._leaving or threading.get_ident() != self._training_thread:
            return
        if self._progress.pass_ended() and self._gang:
            self._boundary(self._gang)

    def _end_of_step(self) -> None:
        if self._is_replica:
            return
        if self._leaving:
            self._save_and_exit()
            return
        self._training_thread = threading.get_ident()
        self._progress.step_ended()
        gang = self._gang if self._gang and not self._gang.outgrown else self._join()
        self._pacer.stepped(self._agent.pace, self._progress.step_s)
        steps = self._progress.position.steps
        due = steps > 1 and (steps.bit_count() == 1 or steps % DISCOVER_EVERY_STEPS == 0)
        if due or gang.obstacle != self._told_obstacle:
            self._told_obstacle = gang.obstacle
            self._mover.look_around(gang.obstacle, idle=True)
        self._boundary(gang)

    def _join(self) -> Gang:
        self._progress.count_from_here()
        is_first, gang = self._gang is None, Gang(self._wishes, self._progress.position)
        self._gang, self._told_obstacle = gang, gang.obstacle
        peers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._mover.look_around(gang.obstacle, idle=True)
        self._agent.tell(local_peers=peers, in_gang=gang.size > 1)
        if is_first:
            self._agent.open()
        return gang

    def _boundary(self, gang: Gang) -> None:
        self._tell_wait(gang)
        if gang.stops_at(self._progress.position, self._progress.upcoming):
            self._stand_by(gang)
        self._progress.going_on()

    def _tell_wait(self, gang: Gang) -> None:
        wait_s = self._progress.wait_s(gang.meets_mid_step)
        if wait_s and gang.size > 1:
            wait_s += VOTE_EVERY_S
        if abs(wait_s - self._told_wait_s) > NOTABLE_CHANGE * self._told_wait_s:
            self._told_wait_s = wait_s
            self._agent.tell(boundary_ns=int(wait_s * 1e9))

    def _wishes(self) -> Wishes:
        agent, reached = self._agent, self._mover.reached
        return Wishes(
            hold=reached != RUN or (agent.goal != RUN and not agent.stopping),
            leave=self._terminated or (agent.stopping and reached != RUN),
            offloaded=reached == OFFLOAD,
        )

    def _stand_by(self, gang: Gang) -> None:
        """A rank moves its state only between votes, so none goes on before all are back."""
        with self._holding_sigterm():
            while True:
                self._news.clear()
                if not (self._terminated or self._agent.stopping):
                    self._mover.obey()
                own = self._wishes()
                agreed = gang.vote(own)
                if agreed.leave or not agreed.hold:
                    break
                if own.hold:
                    self._news.wait(VOTE_EVERY_S)
            if agreed.leave:
                self._prepare_to_leave(gang, agreed)
        if not agreed.leave:
            gang.go_on()
        if not self._save:
            self._pass_on_sigterm(agreed.leave)
        if agreed.leave:
            self._leave()

    @contextmanager
    def _holding_sigterm(self) -> Iterator[None]:
        """The program's own handler might save, and must not meet its tensors while empty."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handler = signal.signal(signal.SIGTERM, self._on_sigterm)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)

    def _prepare_to_leave(self, gang: Gang, agreed: Wishes) -> None:
        self._leaving = True
        if agreed.offloaded:
            gang.carry_cpu_collectives()
            self._mover.fall_back_to_cpu()
        # Each node signals its own ranks, so another's vote can come first.
        deadline_s = time.monotonic() + SIGNAL_PATIENCE_S
        while not (self._save or self._terminated) and time.monotonic() < deadline_s:
            time.sleep(0.01)

    def _pass_on_sigterm(self, leaving: bool) -> None:
        if self._terminated:
            self._terminated = False
            signal.raise_signal(signal.SIGTERM)
        elif leaving and not self._agent.stopping:
            raise SystemExit(TERMINATED)

    def _leave(self) -> None:
        """In mid-step, a trainer that we know saves its last step. Others finish this one first."""
        if not self._progress.position.passes:
            self._save_and_exit()
        elif resume := sys.modules.get("tidelane.torch._resume"):
            resume.save_mid_step()

    def _save_and_exit(self) -> None:
        if self._save and self._gang:
            save, self._save = self._save, None
            save()
            # A launcher that sees one rank exit kills the others, which may still be saving.
            self._gang.vote(Wishes())
            saved()
            raise SystemExit(TERMINATED)
