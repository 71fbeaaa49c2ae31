"""Binding 2,000 one-GPU pods on 1,000 API-only nodes of eight, with and without Tidelane.

Each run has a new cluster, and lasts from the first pod's creation to the last one's binding.
Tidelane's includes its webhook and borrowing the nodes. Its agents are stand-ins that take
orders and send heartbeats. These nodes can have no device plug-in, so they are borrowed whole, with
one holder each. Run `testbeds/kubernetes/install` first, as root.
An argument sets another number of nodes.
"""

import asyncio
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import msgspec
import uvloop

from benchmarks.figures import heading, row
from harness import crowd
from harness.installation import H100, POOL_LABEL, Installation, pod
from harness.kubernetes import GPU, Kubernetes
from harness.live import Live, until
from tidelane.model.protocol import AGENT_PATH
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.informer import Informer
from tidelane.pools.kubernetes.client.kubeconfig import load_rest_config
from tidelane.pools.kubernetes.client.objects import Pod, pods_in

NODES = int(sys.argv[1]) if sys.argv[1:] else 1000
PODS, CREATORS = 2 * NODES, 16
POOL = "bench"
_FULLEST_FIRST = {"type": "MostAllocated", "resources": [{"name": GPU, "weight": 1}]}
PACKING = {
    "percentageOfNodesToScore": 100,
    "profiles": [
        {
            "pluginConfig": [
                {"name": "NodeResourcesFit", "args": {"scoringStrategy": _FULLEST_FIRST}}
            ]
        }
    ],
}
PACKS = "kube-scheduler, set to pack"
STOCK = {
    "kube-scheduler": {},
    "kube-scheduler, scoring the fewest nodes": {"percentageOfNodesToScore": 1},
    PACKS: PACKING,
}


def add_nodes(kubernetes: Kubernetes) -> None:
    labels = {POOL_LABEL: POOL, **H100}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: kubernetes.add_node(f"node-{n}", 8, labels), range(NODES)))


async def bind(kubernetes: Kubernetes, namespace: str, queue: str | None) -> tuple[float, int]:
    """Pods bound a second, and the nodes that they use."""
    api, bound, done = (
        Api(load_rest_config(str(kubernetes.kubeconfig))),
        dict[str, str](),
        asyncio.Event(),
    )
    numbers = iter(range(PODS))

    def changed(_: Pod | None, after: Pod | None) -> None:
        if after:
            bound[after.uid] = after.spec.node_name
        if len(bound) == PODS:
            done.set()

    async def create() -> None:
        for number in numbers:
            await api.call("POST", pods_in(namespace), pod(f"pod-{number}", queue=queue))

    mirror = Informer(api, Pod, pods_in(namespace), changed, {"fieldSelector": "spec.nodeName!="})
    following = asyncio.create_task(mirror.follow())
    await mirror.listed.wait()
    began = time.monotonic()
    await asyncio.gather(*(create() for _ in range(CREATORS)))
    await asyncio.wait_for(done.wait(), 300)
    rate = PODS / (time.monotonic() - began)
    following.cancel()
    await api.close()
    return rate, len(set(bound.values()))


async def stand_in(socket: aiohttp.ClientWebSocketResponse, number: int) -> None:
    """It reports nothing as running: no kubelet starts a pod here, whoever has bound it."""
    node = crowd.Node(socket)
    await node.send(msgspec.structs.replace(crowd.hello(number), pool=POOL))
    beating = asyncio.create_task(node.beat(number * 0.618 % 1))
    try:
        async for _ in socket:
            pass
        raise ConnectionError(f"the server hung up on node-{number}")
    finally:
        beating.cancel()


async def bind_through_tidelane(site: Installation) -> tuple[float, int]:
    access, agents = site.live.access, []
    session = aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {access['token']}"},
        connector=aiohttp.TCPConnector(limit=0),
    )
    async with session, asyncio.TaskGroup() as tasks:
        for number in range(NODES):
            socket = await session.ws_connect(access["url"] + AGENT_PATH)
            agents.append(tasks.create_task(stand_in(socket, number)))
        await asyncio.to_thread(until, lambda: len(site.live.client.nodes()) == NODES)
        try:
            return await bind(site.kubernetes, site.team, "default")
        finally:
            for agent in agents:
                agent.cancel()


def stock(settings: dict[str, object]) -> tuple[float, int]:
    with Kubernetes() as kubernetes:
        kubernetes.start_scheduler(**settings)
        add_nodes(kubernetes)
        return uvloop.run(bind(kubernetes, "default", None))


def ours() -> tuple[float, int]:
    with Kubernetes() as kubernetes, tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        live.start("server", "server", "--port=0")
        site = Installation(kubernetes, live, POOL)
        add_nodes(kubernetes)
        result = uvloop.run(bind_through_tidelane(site))
        print(live.output("server"), end="", file=sys.stderr)
        return result


def main() -> None:
    heading(f"{PODS:,} pods on {NODES:,} nodes, of which {PODS // 8} would do")
    rates = {}
    for name, settings in STOCK.items():
        rate, nodes = stock(settings)
        row(name, f"{rate:.0f} pods/s on {nodes} nodes")
        rates[name] = rate
    rate, nodes = ours()
    row("Tidelane", f"{rate:.0f} pods/s on {nodes} nodes")
    row("Of the rate when set to pack (target: 80%)", f"{rate / rates[PACKS]:.0%}")
    row("Of the best rate", f"{rate / max(rates.values()):.0%}")


if __name__ == "__main__":
    main()
