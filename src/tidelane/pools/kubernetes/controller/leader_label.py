"""Leading a Service to the server that leads.

A standby's pod is Ready, or no rollout would finish. So the Service selects a label, which the
leader puts on its own pod and takes off any other.
"""

from tidelane.host.daemon import race
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.informer import Informer
from tidelane.pools.kubernetes.client.objects import Object, pods_in
from tidelane.pools.kubernetes.client.work_queue import WorkQueue

LEADER = "tidelane.dev/leader"


async def keep_leader_label(api: Api, namespace: str, release: str, own_pod: str) -> None:
    async def reconcile(uid: str) -> None:
        if pod := servers.by_uid.get(uid):
            wanted = "true" if pod.name == own_pod else None
            if pod.metadata.labels.get(LEADER) != wanted:
                patch = {"metadata": {"labels": {LEADER: wanted}}}
                await api.call("PATCH", f"{pods_in(namespace)}/{pod.name}", patch)

    def changed(_: Object | None, after: Object | None) -> None:
        if after:
            work_queue.add(after.uid)

    selector = f"app.kubernetes.io/instance={release},app.kubernetes.io/component=server"
    servers = Informer(api, Object, pods_in(namespace), changed, {"labelSelector": selector})
    work_queue = WorkQueue(reconcile, workers=2)
    await race(servers.follow(), work_queue.run())
