"""The nodes from which a pod's volume claims can be mounted."""

import time
from collections.abc import Iterator
from functools import partial

import msgspec

from tidelane.pools.kubernetes.client.api import Api, ApiError
from tidelane.pools.kubernetes.client.objects import NAMESPACES, Json, Pod
from tidelane.pools.kubernetes.controller.predicates import Rule, matches_node

REREAD_S = 5.0
NOWHERE: Json = {"nodeSelectorTerms": []}


class VolumeTopology:
    """Claims are read only for pods that wait, so no copy of all the cluster's is kept."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._known: dict[tuple[str, str], tuple[float, Json | None]] = {}

    async def read(self, pod: Pod) -> None:
        now_s = time.monotonic()
        for claim in claims_of(pod):
            if claim not in self._known or now_s - self._known[claim][0] > REREAD_S:
                self._known[claim] = now_s, await self._reach_of(*claim)

    def keep_only(self, pods: list[Pod]) -> None:
        wanted, now_s = {claim for pod in pods for claim in claims_of(pod)}, time.monotonic()
        known = self._known.items()
        self._known = {k: v for k, v in known if k in wanted or now_s - v[0] < REREAD_S}

    def rules_for(self, pod: Pod) -> Iterator[Rule]:
        for claim in claims_of(pod):
            if reach := self._known.get(claim, (0, NOWHERE))[1]:
                state = "unbound " if reach is NOWHERE else ""
                yield Rule(f"the {state}volume claim {claim[1]}", partial(matches_node, reach))

    async def _reach_of(self, namespace: str, name: str) -> Json | None:
        """A node selector, or None for anywhere."""
        try:
            claim = await self._get(f"{NAMESPACES}/{namespace}/persistentvolumeclaims/{name}")
            if volume := claim["spec"].get("volumeName"):
                spec = (await self._get(f"/api/v1/persistentvolumes/{volume}"))["spec"]
                return spec.get("nodeAffinity", {}).get("required") or None
            if not (class_name := claim["spec"].get("storageClassName")):
                return NOWHERE
            storage = await self._get(f"/apis/storage.k8s.io/v1/storageclasses/{class_name}")
        except ApiError as error:
            if error.retryable:
                raise
            return NOWHERE if error.status == 404 else None  # An older chart does not allow it.
        if storage.get("volumeBindingMode") != "WaitForFirstConsumer":
            return NOWHERE
        terms = [
            {"matchExpressions": [{**e, "operator": "In"} for e in each["matchLabelExpressions"]]}
            for each in storage.get("allowedTopologies", ())
        ]
        return {"nodeSelectorTerms": terms} if terms else None

    async def _get(self, path: str) -> Json:
        return msgspec.json.decode(await self._api.call("GET", path), type=Json)


def claims_of(pod: Pod) -> list[tuple[str, str]]:
    sources = (volume.persistent_volume_claim for volume in pod.spec.volumes)
    return [(pod.metadata.namespace, source["claimName"]) for source in sources if source]
