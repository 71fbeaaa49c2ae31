"""Starting a pod in each Kubernetes pool, to see that it gets its own GPU and no other."""

import re
import time

from tidelane.client.api import Client
from tidelane.client.transport import Transport
from tidelane.doctor.check import Context, Skipped
from tidelane.doctor.installation import ANSWER_WITHIN_S, cluster_client
from tidelane.host.home import find_access
from tidelane.model.errors import Forbidden, TidelaneError
from tidelane.model.fleet_views import PoolView
from tidelane.model.views import WorkloadView

END = "end of the list"
SCRIPT = f"ls /dev; PATH=$PATH:/usr/local/nvidia/bin nvidia-smi -L 2>&1; echo {END}; sleep 60"
FINISH_WITHIN_S = 150
ROOM_WITHIN_S = 20
ADVICE = 'See "Platforms" in docs/kubernetes-install.md.'


def sees_its_gpu(context: Context) -> None:
    client = cluster_client()
    try:
        listed = Transport(find_access(), ANSWER_WITHIN_S).call("GET", "/pools", list[PoolView])
    except TidelaneError:
        raise Skipped("The server does not list its pools. See the check called server.") from None
    if not (pools := [pool.name for pool in listed if pool.provider == "kubernetes"]):
        raise Skipped("The cluster has no Kubernetes pool.")
    deadline_s = time.monotonic() + FINISH_WITHIN_S
    for pool in pools:
        job, output = _run_pod(client, pool, deadline_s)
        ((name, (index,)),) = job.gpus.items()
        node = next(node for node in client.nodes() if node.name == name)
        if problem := judge(output, node.gpus[index].uuid, node.emulated):
            raise TidelaneError(f"A pod with one GPU on {name} {problem}. {ADVICE}")
        emulated = " The GPU is emulated." * node.emulated
        context.note(f"A pod on {name} in the pool {pool} sees no GPU but its own.{emulated}")


def judge(output: str, uuid: str, emulated: bool) -> str:
    """What is wrong with what the pod printed, if anything."""
    nodes = re.findall(r"^nvidia\d+$", output, re.MULTILINE)
    cards = re.findall(r"^GPU \d+:", output, re.MULTILINE)
    if len(nodes) > 1 or len(cards) > 1:
        return f"sees {max(len(nodes), len(cards))} GPUs"
    if emulated:
        return ""
    if not nodes:
        return "has no GPU's device node in /dev"
    if not cards:
        return f"cannot list its GPU ({output.strip().splitlines()[-1][:200]})"
    return "" if uuid in output else f"sees another GPU than its own, {uuid}"


def _run_pod(client: Client, pool: str, deadline_s: float) -> tuple[WorkloadView, str]:
    """At the lowest priority, so that it takes nobody's GPU. Returns what it printed."""
    spec = {"name": "doctor", "run": SCRIPT, "gpu": 1, "selector": {"pool": pool}, "grace": "1s"}
    try:
        job = client.submit({**spec, "priority": -(10**9)})
    except Forbidden as error:
        raise Skipped(f"This token may not start a pod: {error}") from None
    began_s = time.monotonic()
    try:
        while True:
            job = client.describe(job.id)
            output, ended, _ = b"".join(client.logs(job.id)).decode(errors="replace").partition(END)
            if ended and job.gpus:
                return job, output
            if job.state == "pending" and time.monotonic() > began_s + ROOM_WITHIN_S:
                raise Skipped(f"The pool {pool} has no room for a pod: {job.reason}")
            if job.finished or time.monotonic() > deadline_s:
                raise TidelaneError(f"A pod in the pool {pool} is {job.state}: {job.reason}")
            time.sleep(0.2)
    finally:
        if not job.finished:
            client.cancel(job.id)
