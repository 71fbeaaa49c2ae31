"""The agent's side of `tidelane port-forward`: a WebSocket joined to a port of a job."""

import asyncio
from contextlib import closing, suppress

import msgspec
from aiohttp import WSMsgType, web

from tidelane.agent.listeners import address_of_listener
from tidelane.agent.runtime import Running
from tidelane.host.daemon import race
from tidelane.model.shell import Connected, Exit, Frame, Input, Output

_decode = msgspec.msgpack.Decoder(Input).decode


async def serve(request: web.BaseRequest, running: Running, port: int) -> web.StreamResponse:
    caller = web.WebSocketResponse(compress=False)
    await caller.prepare(request)
    with suppress(ConnectionError, msgspec.DecodeError):
        await _send(caller, await _relay(caller, running, port))
    await caller.close()
    return caller


async def _relay(caller: web.WebSocketResponse, running: Running, port: int) -> Exit:
    """Jobs share their node's ports, so it must be one of this job's processes that listens."""
    if not (address := await asyncio.to_thread(address_of_listener, port, running.pids())):
        return Exit(1, f"no process of the job listens on port {port}.")
    try:
        reader, writer = await asyncio.open_connection(address, port)
    except OSError as error:
        return Exit(1, f"cannot connect to port {port} of the job: {error.strerror}.")

    async def inward() -> None:
        async for message in caller:
            # The job may answer and close with input unread, and its answer must still get out.
            with suppress(OSError, RuntimeError):
                if message.type is WSMsgType.BINARY and (data := _decode(message.data).data):
                    writer.write(data)
                    await writer.drain()
                else:
                    writer.write_eof()

    async def outward() -> None:
        while data := await reader.read(1 << 16):
            await _send(caller, Output(data))
            await asyncio.sleep(0)  # A flood of output must not delay the reflex.

    with closing(writer), suppress(OSError):
        await _send(caller, Connected())
        await race(inward(), outward())
    return Exit(0)


async def _send(caller: web.WebSocketResponse, frame: Frame) -> None:
    await caller.send_bytes(msgspec.msgpack.encode(frame))
