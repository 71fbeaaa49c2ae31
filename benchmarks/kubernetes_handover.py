"""Getting a GPU back on a real kubelet: preemption with and without Tidelane, and then a pause.

Run `testbeds/kubernetes/install` first, as root. The GPU is emulated, and no model is loaded.
An argument sets another number of preemptions.
"""

import asyncio
import http.client
import sys
import tempfile
import time
from urllib.parse import urlsplit

from benchmarks.figures import heading, latencies
from harness.installation import Installation, pod
from harness.kubernetes import BUSYBOX, Kubernetes
from harness.live import Live, until
from tidelane.agent.reflex import QUIET_S
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.informer import Informer
from tidelane.pools.kubernetes.client.kubeconfig import load_rest_config
from tidelane.pools.kubernetes.client.objects import Pod, pods_in

PREEMPTIONS = int(sys.argv[1]) if sys.argv[1:] else 10
REQUESTS = 20 * PREEMPTIONS
SETTLE_S = 3.0
TRAINER = "trap exit TERM; while :; do :; done"
REPLICA = "echo ok | tee /tmp/health > /tmp/ask; exec httpd -f -h /tmp -p $PORT"


async def preemptions(kubernetes: Kubernetes, namespace: str, queue: str | None) -> list[float]:
    """At its best: the victim has no grace, the image is there, and nothing else waits."""
    api, running = Api(load_rest_config(str(kubernetes.kubeconfig))), dict[str, asyncio.Event]()
    pods = pods_in(namespace)

    def changed(_: Pod | None, after: Pod | None) -> None:
        if after and after.status.phase == "Running":
            running[after.name].set()

    async def start(name: str, run: str, **spec: str) -> float:
        running[name], began = asyncio.Event(), time.monotonic()
        manifest = pod(name, 1, run, queue, {"terminationGracePeriodSeconds": 0, **spec})
        await api.call("POST", pods, manifest)
        await asyncio.wait_for(running[name].wait(), 60)
        return time.monotonic() - began

    following = asyncio.create_task(Informer(api, Pod, pods, changed).follow())
    times = []
    for number in range(PREEMPTIONS):
        await start(f"trainer-{number}", TRAINER)
        await asyncio.sleep(SETTLE_S)
        times.append(await start(f"urgent-{number}", "sleep 600", priorityClassName="urgent"))
        await api.call("DELETE", f"{pods}/urgent-{number}")
        await asyncio.sleep(SETTLE_S)
    following.cancel()
    await api.close()
    return times


def answers(live: Live, url: str) -> list[float]:
    parts, times = urlsplit(url), []
    connection = http.client.HTTPConnection(parts.netloc)
    headers = {"Authorization": f"Bearer {live.access['token']}"}
    for _ in range(REQUESTS):
        time.sleep(QUIET_S * 2)  # So that the trainer runs again, and each request must stop it.
        sent = time.monotonic()
        connection.request("GET", f"{parts.path}/ask", None, headers)
        assert connection.getresponse().read() == b"ok\n"
        times.append(time.monotonic() - sent)
    return times


def main() -> None:
    with Kubernetes() as kubernetes, tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        live.start("server", "server", "--port=0")
        live.start("gateway", "gateway", "--port=0")
        site = Installation(kubernetes, live, "bench", values={"gpuDelivery": "kubelet"})
        site.add_real_node(gpus=1)
        urgent = {"metadata": {"name": "urgent"}, "value": 5}
        kubernetes.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", urgent)
        stock = asyncio.run(preemptions(kubernetes, "default", None))
        evicting = asyncio.run(preemptions(kubernetes, site.team, "default"))

        site.create("trainer", run=TRAINER, gpu_memory="30GiB")
        site.running("trainer")
        ours = answers(live, live.serve(run=REPLICA, image=BUSYBOX, gpu=1, gpu_memory="40GiB"))
        trainer = f"{site.team}@bench/trainer"
        until(lambda: live.client.describe(trainer).pauses >= REQUESTS * 0.9)

        heading("Getting a GPU back from a training pod")
        latencies("kube-scheduler: from creating a pod to Running", stock)
        latencies("Tidelane: from creating a pod to Running", evicting)
        latencies("Tidelane, by a pause: from a request to its answer", ours)


if __name__ == "__main__":
    main()
