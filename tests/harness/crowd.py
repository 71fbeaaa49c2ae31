"""Nodes that speak the agents' protocol to a real server, obey at once and start no process.

python -m harness.crowd NODES
"""

import asyncio
import itertools
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import msgspec

from tidelane.host.daemon import run_daemon
from tidelane.host.home import find_access
from tidelane.model import protocol
from tidelane.model.hardware import Device, Hardware
from tidelane.model.reports import Contact, Load, Status
from tidelane.model.states import Goal, Phase

NODES_IN_A_RACK, RACKS_IN_A_SITE = 20, 17
SITES = ("east", "north", "west")
_PHASES = {
    Goal.RUN: Phase.RUNNING,
    Goal.PAUSE: Phase.PAUSED,
    Goal.OFFLOAD: Phase.OFFLOADED,
    Goal.STOP: Phase.EXITED,
}
_decode = msgspec.msgpack.Decoder(protocol.ToAgent | protocol.Pong).decode


def hello(number):
    rack = number // NODES_IN_A_RACK
    labels = (("rack", f"r{rack + 1}"), ("site", SITES[rack // RACKS_IN_A_SITE % len(SITES)]))
    hardware = Hardware(
        (Device("H100", 81_920),) * 8, 128_000, 2 << 20, labels=labels, emulated=True
    )
    return protocol.Hello(
        f"node-{number}", hardware, Contact(instance=str(number)), moves_data=True
    )


class Node:
    def __init__(self, socket):
        self._socket = socket
        self._assignments, self._reported = (), set()

    async def send(self, message):
        await self._socket.send_bytes(msgspec.msgpack.encode(message))

    async def obey(self, orders):
        self._assignments = orders.assignments
        statuses = {
            Status(a.allocation, _PHASES[a.goal], a.order, stopped=a.goal is Goal.STOP)
            for a in orders.assignments
        }
        news, self._reported = statuses - self._reported, statuses
        if news:
            await self.send(protocol.Report(tuple(news)))

    async def beat(self, phase_s):
        await asyncio.sleep(phase_s)
        for beats in itertools.count():
            busy_ns = time.monotonic_ns() * 7 // 10
            loads = tuple(
                Load(a.allocation, busy_ns=busy_ns if a.launch.serving else 0)
                for a in self._assignments
            )
            await self.send(protocol.Heartbeat(loads))
            if beats % 2:
                await self.send(protocol.Ping(time.monotonic_ns()))
            await asyncio.sleep(protocol.HEARTBEAT_S)


async def _stay_joined(session, url, number, door, joined):
    while True:
        async with door:
            socket = await session.ws_connect(url)
            node = Node(socket)
            await node.send(hello(number))
            await node.obey(_decode(await socket.receive_bytes()))
        joined.set()
        beating = asyncio.create_task(node.beat(number * 0.618 % 1))
        async for frame in socket:
            if isinstance(message := _decode(frame.data), protocol.Orders):
                await node.obey(message)
        beating.cancel()


async def main(count):
    access = find_access()
    url, door = access.url + protocol.AGENT_PATH, asyncio.Semaphore(50)
    async with (
        aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {access.token}"},
            connector=aiohttp.TCPConnector(limit=0),
        ) as session,
        asyncio.TaskGroup() as nodes,
    ):
        joined = [asyncio.Event() for _ in range(count)]
        for number, event in enumerate(joined):
            nodes.create_task(_stay_joined(session, url, number, door, event))
        for event in joined:
            await event.wait()
        print(f"{count} nodes have joined", flush=True)


def join(live, count):
    """Add `count` nodes of eight H100s to a live cluster, which ends them when it closes."""
    command = [sys.executable, "-m", "harness.crowd", str(count)]
    live.processes["crowd"] = crowd = subprocess.Popen(
        command, env=live.env, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True
    )
    assert crowd.stdout.readline()


if __name__ == "__main__":
    run_daemon(main(int(sys.argv[1])))
