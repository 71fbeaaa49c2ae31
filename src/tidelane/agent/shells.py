"""The agent's side of `tidelane exec`: a WebSocket joined to a process inside a job."""

import asyncio
import fcntl
import os
import socket
import struct
import termios
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
from aiohttp import WSMsgType, web

from tidelane.agent import containers
from tidelane.agent.processes import Container, Process
from tidelane.agent.shim import LOG_FILE
from tidelane.agent.task import Task
from tidelane.host.daemon import race
from tidelane.model.errors import TidelaneError
from tidelane.model.shell import SHELL, Exit, Frame, FromCaller, Input, Open, Output, Resize

LAST_OUTPUT_S = 0.2
"""How long a stream that something in the background holds open may be quiet after the exit."""
_decode = msgspec.msgpack.Decoder(FromCaller).decode


class Shells:
    def __init__(self) -> None:
        self._open: dict[str, set[web.WebSocketResponse]] = defaultdict(set)

    async def serve(self, request: web.BaseRequest, task: Task) -> web.StreamResponse:
        caller = web.WebSocketResponse(compress=False)
        await caller.prepare(request)
        self._open[task.id].add(caller)
        try:
            if isinstance(opening := _decode(await caller.receive_bytes()), Open):
                with ExitStack() as stack:
                    await _Session(caller, task, opening, stack).run()
        except (TidelaneError, OSError, TypeError, msgspec.DecodeError) as error:
            await _send(caller, Exit(1, str(error)))
        finally:
            self._open[task.id].discard(caller)
            if not self._open[task.id]:
                del self._open[task.id]
        await caller.close()
        return caller

    async def tell(self, task: Task, text: str) -> None:
        """Put a line where the job's owner looks: in its log and its open shells."""
        with suppress(OSError), (task.folder / LOG_FILE).open("a") as log:
            log.write(f"tidelane: {text}\n")
        for caller in list(self._open.get(task.id, ())):
            await _send(caller, Output(f"\r\ntidelane: {text}\r\n".encode(), 2))


class _Session:
    def __init__(
        self, caller: web.WebSocketResponse, task: Task, opening: Open, stack: ExitStack
    ) -> None:
        if not isinstance(running := task.running, Process):
            raise TidelaneError('this job is a pod. Enter it with "kubectl exec".')
        self._caller, self._terminal, self._exited = caller, opening.terminal, False
        argv = list(opening.command or SHELL)
        if isinstance(running, Container):
            flags = "-it" if self._terminal else "-i"
            argv = [containers.find_engine(), "exec", flags, containers.name_of(task.folder), *argv]
        env = {"TERM": self._terminal} if self._terminal else {}
        self._request = msgspec.json.encode({"argv": argv, "env": env}) + b"\n"
        self._channel, their_channel = socket.socketpair()
        stack.enter_context(self._channel).setblocking(False)
        pairs = [os.openpty()] if self._terminal else [os.pipe()[::-1], os.pipe(), os.pipe()]
        ends = [stack.enter_context(open(ours, "r+b", 0)) for ours, _ in pairs]  # noqa: SIM115
        self._input, self._outputs = ends[0], [end.fileno() for end in ends[1:] or ends]
        theirs = [end for _, end in pairs]
        try:
            for end in ends:
                os.set_blocking(end.fileno(), False)
            self._resize(opening.size)
            running.enter([their_channel.fileno(), *(theirs * 3)[:3]])
        finally:
            their_channel.close()
            for descriptor in theirs:
                os.close(descriptor)

    async def run(self) -> None:
        await asyncio.get_running_loop().sock_sendall(self._channel, self._request)
        await race(self._pass_input(), self._pass_output())

    async def _pass_input(self) -> None:
        async for message in self._caller:
            frame = _decode(message.data) if message.type is WSMsgType.BINARY else None
            if isinstance(frame, Resize):
                self._resize(frame)
            elif isinstance(frame, Input) and not self._input.closed:
                with suppress(OSError):
                    await self._write(frame.data or (b"\x04" if self._terminal else b""))

    async def _write(self, data: bytes) -> None:
        loop = asyncio.get_running_loop()
        if not data:
            self._input.close()
        while data:
            await _ready(self._input.fileno(), loop.add_writer, loop.remove_writer)
            data = data[self._input.write(data) or 0 :]

    async def _pass_output(self) -> None:
        streams = (self._copy(end, stream) for stream, end in enumerate(self._outputs, 1))
        code, *_ = await asyncio.gather(self._exit_code(), *streams)
        await _send(self._caller, Exit(int(code)) if code else Exit(1, "the job has ended."))

    async def _exit_code(self) -> bytes:
        try:
            return await asyncio.get_running_loop().sock_recv(self._channel, 16)
        except OSError:
            return b""
        finally:
            self._exited = True

    async def _copy(self, descriptor: int, stream: int) -> None:
        loop = asyncio.get_running_loop()
        while True:
            exited = self._exited
            try:
                data = os.read(descriptor, 1 << 16)
            except BlockingIOError:
                if exited:
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(LAST_OUTPUT_S):
                        await _ready(descriptor, loop.add_reader, loop.remove_reader)
                continue
            except OSError:
                return  # How a terminal says that its other end is closed.
            if not data:
                return
            await _send(self._caller, Output(data, stream))
            await asyncio.sleep(0)  # A flood of output must not delay the reflex.

    def _resize(self, size: Resize) -> None:
        with suppress(struct.error):
            if self._terminal:
                window = struct.pack("HHxxxx", size.rows, size.columns)
                fcntl.ioctl(self._input, termios.TIOCSWINSZ, window)


async def _ready(descriptor: int, watch: Callable[..., Any], forget: Callable[..., Any]) -> None:
    ready = asyncio.Event()
    watch(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        forget(descriptor)


async def _send(caller: web.WebSocketResponse, frame: Frame) -> None:
    with suppress(ConnectionError):
        await caller.send_bytes(msgspec.msgpack.encode(frame))
