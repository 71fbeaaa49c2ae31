"""`tidelane port-forward`, and the streams to a job that it shares with `tidelane ssh`."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from functools import partial

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from tidelane.cli.output import plain
from tidelane.cli.running_job import LOST, RunningJob, frame_in
from tidelane.host.daemon import race
from tidelane.model.errors import TidelaneError
from tidelane.model.shell import Exit, Frame, Input, Output


class JobStream:
    """A command in a job, or a connection to one of its ports."""

    def __init__(self, socket: ClientConnection) -> None:
        self._socket, self._ending = socket, Exit(1, LOST)

    @classmethod
    async def open(cls, job: RunningJob, route: str) -> "JobStream":
        try:
            return cls(await connect(**job.address(route)))
        except (OSError, WebSocketException) as error:
            raise job.unreachable(error) from None

    @classmethod
    async def to_port(cls, job: RunningJob, port: int) -> "JobStream":
        stream, answer = await cls.open(job, f"ports/{port}"), None
        with suppress(ConnectionClosed):
            answer = frame_in(await stream._socket.recv())
        if answer is None or isinstance(answer, Exit):
            await stream._socket.close()
            raise TidelaneError(answer.error if answer else LOST)
        return stream

    async def send(self, frame: Frame) -> None:
        with suppress(ConnectionClosed):
            await self._socket.send(msgspec.msgpack.encode(frame))

    async def relay(
        self, read: Callable[[], Awaitable[Frame]], write: Callable[[Output], Awaitable[None]]
    ) -> Exit:
        """Until the job's side ends. Each way waits for its receiver, so little is buffered."""

        async def inward() -> None:
            while True:
                await self.send(await read())

        async def outward() -> None:
            with suppress(ConnectionClosed):
                async for message in self._socket:
                    if isinstance(frame := frame_in(message), Output):
                        await write(frame)
                    elif isinstance(frame, Exit):
                        self._ending = frame
                        return

        async with self._socket:
            await race(inward(), outward())
        return self._ending


async def forward(job: RunningJob, address: str, ports: Sequence[tuple[int, int]]) -> None:
    """Each pair is a port here, which may be 0, and one of the job."""
    for local, remote in ports:
        try:
            server = await asyncio.start_server(partial(_carry, job, remote), address, local)
        except OSError as error:
            raise TidelaneError(
                f"cannot listen on {address}:{local}: {error.strerror}. "
                f'Write ":{remote}" to take any free port.'
            ) from None
        local = server.sockets[0].getsockname()[1]
        print(f"Forwarding {address}:{local} to port {remote} of {job.view.name}", flush=True)
    await asyncio.Event().wait()


async def _carry(
    job: RunningJob, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    ended = False

    async def read() -> Input:
        nonlocal ended
        if ended:
            await asyncio.Event().wait()
        ended = not (data := await reader.read(1 << 16))
        return Input(data)

    async def write(output: Output) -> None:
        writer.write(output.data)
        await writer.drain()

    with closing(writer), suppress(OSError, asyncio.CancelledError):
        try:
            error = (await (await JobStream.to_port(job, port)).relay(read, write)).error
        except TidelaneError as refusal:
            error = str(refusal)
        if error:
            print(f"tidelane: {plain(error)}", file=sys.stderr)
