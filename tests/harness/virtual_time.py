"""An event loop whose clock jumps to the next timer, so that minutes pass at once."""

import asyncio
import selectors


class _Selector(selectors.DefaultSelector):
    now_s = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "it waits for something that will never happen"
        self.now_s += timeout
        return super().select(0)


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Selector())

    def time(self):
        return self._selector.now_s


def now():
    return asyncio.get_running_loop().time()


def run(coroutine):
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(coroutine)
