"""When an attached process gives way: a job between two steps, a replica between requests."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tidelane.torch import saved
from tidelane.torch._agent_client import OFFLOAD, RUN, AgentClient
from tidelane.torch._gang import Gang, Wishes
from tidelane.torch._idle import await_idle
from tidelane.torch._mover import Mover, hold_to_share
from tidelane.torch._pacing import Pacer, mark_on_gpu

VOTE_EVERY_S = 0.1
SURVEY_EVERY_STEPS = 1024
SIGNAL_PATIENCE_S = 2.0
TERMINATED = 128 + signal.SIGTERM


class Session:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._is_replica = "TIDELANE_REPLICA" in os.environ
        self._save: Callable[[], object] | None = None
        self._marks_steps = self._terminated = self._left = False
        self._pacer = Pacer(mark_on_gpu)
        self._inherited: list[object] = []
        self._begin()
        os.register_at_fork(after_in_child=self._forked)
        register_optimizer_step_post_hook(self._after_optimizer)
        # With several GPUs it is not yet known which are this process's. Its memory will tell.
        if "," not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
            torch.cuda._lazy_call(lambda: hold_to_share(0))

    def save_on_the_way_out(self, save: Callable[[], object]) -> None:
        self._save = save
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def marked_boundary(self) -> None:
        self._marks_steps = True
        self._boundary()

    def _begin(self) -> None:
        """A job's process is heard from at its first step, so launchers and loaders never are."""
        self._agent = AgentClient(self._folder, self._ordered)
        self._mover = Mover(self._agent)
        self._news = threading.Event()
        self._gang: Gang | None = None
        self._steps, self._stepped_at_s = 0, 0.0
        self._recent_s: deque[float] = deque(maxlen=8)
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
        if not self._is_replica:
            self._news.set()
            return
        # Its first order comes when it is ready, and none comes while it has a request to answer.
        if not self._news.is_set():
            self._news.set()
            self._mover.look_around()
        if self._agent.goal == OFFLOAD and self._mover.reached != OFFLOAD:
            await_idle()
        self._mover.obey()

    def _on_sigterm(self, *_: Any) -> None:
        self._terminated = True

    def _after_optimizer(self, *_: Any) -> None:
        if self._marks_steps or torch.compiler.is_compiling():
            return
        in_backward = torch._C._current_graph_task_id() != -1
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if not (in_backward or capturing):
            self._boundary()

    def _boundary(self) -> None:
        if self._is_replica or self._left:
            return
        if self._steps:
            self._recent_s.append(time.monotonic() - self._stepped_at_s)
        self._steps += 1
        gang = self._gang if self._gang and not self._gang.outgrown else self._join()
        # The shortest is the one that no pause has stretched.
        self._pacer.stepped(self._agent.pace, min(self._recent_s, default=0))
        if self._steps.bit_count() == 1 or self._steps % SURVEY_EVERY_STEPS == 0:
            self._take_stock(gang)
        obstacle = gang.obstacle
        if any(gang.vote_in_passing(self._wishes())):
            self._stand_by(gang)
        if gang.obstacle != obstacle:
            self._take_stock(gang)
        self._stepped_at_s = time.monotonic()

    def _join(self) -> Gang:
        is_first, gang = self._gang is None, Gang()
        self._gang = gang
        peers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._mover.look_around(gang.obstacle)
        self._agent.tell(local_peers=peers, in_gang=gang.size > 1)
        if is_first:
            self._agent.open()
        return gang

    def _take_stock(self, gang: Gang) -> None:
        if self._recent_s:
            self._mover.look_around(gang.obstacle)
            steps_to_agree = 2 if gang.size > 1 else 1
            self._agent.tell(boundary_ns=int(steps_to_agree * min(self._recent_s) * 1e9))

    def _wishes(self) -> Wishes:
        return Wishes(self._agent.goal != RUN or self._mover.reached != RUN, self._terminated)

    def _stand_by(self, gang: Gang) -> None:
        """A rank moves its state only between votes, so none goes on before all are back."""
        with self._holding_sigterm():
            while True:
                self._news.clear()
                if not self._terminated:
                    self._mover.obey()
                own = self._wishes()
                agreed = gang.vote(own)
                if agreed.leave or not agreed.hold:
                    break
                if own.hold:
                    self._news.wait(VOTE_EVERY_S)
            if agreed.leave and not self._save:
                self._await_own_sigterm()
        if agreed.leave or self._terminated:
            self._leave(together=agreed.leave)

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

    def _await_own_sigterm(self) -> None:
        """Each node signals its own ranks, so another's vote can come first."""
        deadline_s = time.monotonic() + SIGNAL_PATIENCE_S
        while not self._terminated and time.monotonic() < deadline_s:
            time.sleep(0.01)

    def _leave(self, together: bool) -> None:
        if self._save and not together:
            return  # The signal came just after the vote, and the next one will carry it.
        self._left = True
        self._mover.settle_on_host()
        if self._save:
            self._save()
            saved()
        if self._save or not self._terminated:
            raise SystemExit(TERMINATED)
        signal.raise_signal(signal.SIGTERM)
