"""Running a blocking SDK in a process of its own, where it can hold up nothing but its pool."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from tidelane.model.errors import TidelaneError

S = TypeVar("S")
T = TypeVar("T")
P = ParamSpec("P")

_subject: list[Any] = []
"""In the other process: the object, once it has been made."""


class SubprocessProxy(Generic[S]):
    """An object that lives in another process. Its calls run there one at a time."""

    def __init__(self, make: Callable[[], S]) -> None:
        self._make = make
        self._worker: tuple[ProcessPoolExecutor, int] | None = None
        self._turn = asyncio.Lock()

    async def call(
        self, method: Callable[Concatenate[S, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        async with self._turn:
            try:
                if self._worker is None:
                    context = multiprocessing.get_context("spawn")
                    executor = ProcessPoolExecutor(1, context, initializer=_follow_parent)
                    self._worker = executor, await asyncio.wrap_future(executor.submit(os.getpid))
                future = self._worker[0].submit(_call, self._make, method, args, kwargs)
                return await asyncio.wrap_future(future)
            except BrokenProcessPool:
                self._worker = None
                raise TidelaneError("the process that calls its provider was killed") from None
            except asyncio.CancelledError:
                # A call that was given up must not take effect at some later time.
                self.close()
                raise

    def close(self) -> None:
        if self._worker:
            (executor, pid), self._worker = self._worker, None
            if any(child.pid == pid for child in multiprocessing.active_children()):
                os.kill(pid, signal.SIGKILL)
            executor.shutdown(wait=False, cancel_futures=True)


def _call(make: Callable[[], Any], method: Callable[..., T], args: Any, kwargs: Any) -> T:
    if not _subject:
        _subject.append(make())
    return method(_subject[0], *args, **kwargs)


def _follow_parent() -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
