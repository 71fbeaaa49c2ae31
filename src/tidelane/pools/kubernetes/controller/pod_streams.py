"""`exec` and `port-forward` for a pod: Tidelane's frames as the channels of the API server."""

from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from tidelane.host.daemon import race
from tidelane.model.errors import Refused, Unavailable
from tidelane.model.records import Allocation
from tidelane.model.shell import SHELL, Connected, Exit, FromCaller, Input, Open, Output, Resize
from tidelane.pools.hosting import Caller
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.objects import Pod
from tidelane.pools.kubernetes.controller.cache import ClusterCache

_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_DATA = 0
_decode = msgspec.msgpack.Decoder(FromCaller).decode


def pod_of(cache: ClusterCache, allocation: Allocation) -> Pod:
    """Only one that was made from a spec: who may enter any other is for Kubernetes to say."""
    for pod in cache.of_workload[allocation.workload]:
        made = pod.metadata.labels.get(label_keys.MADE_BY) == cache.pool
        if made and pod.metadata.namespace == cache.namespace and pod.allocation == allocation.id:
            return pod
    raise Refused("this pod was not made from a Tidelane spec. Reach it with kubectl.")


async def run_in(api: Api, pod: Pod, caller: Caller) -> None:
    if not isinstance(opening := _decode(await caller.receive()), Open):
        return
    command = opening.command or SHELL
    if opening.terminal:
        command = ("env", f"TERM={opening.terminal}", *command)
    streams = ("stdin", "stdout", "tty" if opening.terminal else "stderr")
    query = [("container", pod.spec.containers[0].name), *((name, "true") for name in streams)]
    query += (("command", word) for word in command)

    async def pass_on(frame: FromCaller) -> None:
        if isinstance(frame, Resize) and opening.terminal:
            size = msgspec.json.encode({"Width": frame.columns, "Height": frame.rows})
            await _write(socket, _RESIZE, size)
        elif isinstance(frame, Input) and (frame.data or opening.terminal):
            await _write(socket, _STDIN, frame.data or b"\x04")
        elif isinstance(frame, Input):
            await _write(socket, _CLOSE, bytes([_STDIN]))

    async def inward() -> None:
        await pass_on(opening.size)
        while data := await caller.receive():
            await pass_on(_decode(data))

    async def outward() -> None:
        async for message in socket:
            channel, data = _split(message)
            if data and channel == _STATUS:
                return await caller.send(msgspec.msgpack.encode(_exit_in(data)))
            if data and channel in (_STDOUT, _STDERR):
                await caller.send(msgspec.msgpack.encode(Output(data, channel)))
        raise Unavailable("the API server closed the connection to the pod.")

    async with api.stream(f"{pod.path}/exec", query, "v5.channel.k8s.io") as socket:
        await race(inward(), outward())


async def forward_to(api: Api, pod: Pod, port: int, caller: Caller) -> None:
    if pod.spec.host_network:
        raise Refused('this pod shares the ports of its node. Give its job a "port" instead.')

    async def inward() -> None:
        while data := await caller.receive():
            if isinstance(frame := _decode(data), Input) and frame.data:
                await _write(socket, _DATA, frame.data)

    async def outward() -> None:
        begun, ending = set(), Exit(0)
        async for message in socket:
            channel, data = _split(message)
            if channel not in begun:  # Each begins with the port's number.
                begun.add(channel)
                data = data[2:]
            if data and channel == _DATA:
                await caller.send(msgspec.msgpack.encode(Output(data)))
            elif data:
                ending = Exit(1, data.decode(errors="replace"))
        await caller.send(msgspec.msgpack.encode(ending))

    path, query = f"{pod.path}/portforward", [("ports", str(port))]
    async with api.stream(path, query, "v4.channel.k8s.io") as socket:
        await caller.send(msgspec.msgpack.encode(Connected()))
        await race(inward(), outward())


async def _write(socket: aiohttp.ClientWebSocketResponse, channel: int, data: bytes) -> None:
    with suppress(ConnectionError):  # Its last output must still get out.
        await socket.send_bytes(bytes([channel]) + data)


def _split(message: aiohttp.WSMessage) -> tuple[int, bytes]:
    data = message.data if message.type is aiohttp.WSMsgType.BINARY else b""
    return (data[0], data[1:]) if data else (-1, b"")


def _exit_in(text: bytes) -> Exit:
    status = msgspec.json.decode(text, type=dict[str, Any])
    if status.get("status") == "Success":
        return Exit(0)
    for cause in status.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return Exit(int(cause["message"]))
    return Exit(1, str(status.get("message")))
