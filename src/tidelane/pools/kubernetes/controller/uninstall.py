"""Leaving a cluster as it was found."""

import asyncio
import time

from tidelane.model.errors import TidelaneError
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.objects import Pod
from tidelane.pools.kubernetes.controller.cache import ClusterCache

QUIET_S = 2.0
"""A server that is still on its way out may make one more holder."""
POLL_S = 0.25


async def release(api: Api, pool: str, namespace: str, within_s: float) -> int:
    """Delete the pool's pods, and then its holders. Returns how many pods that was.

    A user's pod has lost its GPU request for good, so it can only be deleted. Without the webhook,
    its controller makes an ordinary one in its place.
    """
    cache = ClusterCache(api, pool, namespace, "")
    deleted: set[str] = set()
    began_s = busy_s = time.monotonic()
    while time.monotonic() - busy_s < QUIET_S:
        for informer in (cache.pods, cache.opted_in):
            await informer.relist()
        work = [pod for pod in cache.pods.by_uid.values() if _is_work(cache, pod)]
        indexes = cache.holders, cache.placeholders
        holders = [pod for index in indexes for key in index.groups for pod in index[key]]
        if left := work or holders:
            busy_s = time.monotonic()
            if busy_s - began_s > within_s:
                raise TidelaneError(
                    f"{len(left)} pods, such as {left[0].metadata.namespace}/{left[0].name}, have "
                    "not ended. See to them, and run this again."
                )
        for pod in left:
            if pod.uid not in deleted:
                await api.delete(pod.path, pod.uid)
                deleted.add(pod.uid)
        await asyncio.sleep(POLL_S)
    return len(deleted)


def _is_work(cache: ClusterCache, pod: Pod) -> bool:
    placed = bool(pod.gated or pod.allocation) and not pod.finished
    return cache.is_created(pod) or (placed and cache.is_ours(pod))
