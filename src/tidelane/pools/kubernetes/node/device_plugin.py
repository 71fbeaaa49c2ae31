"""The device plug-in, by which a pod gets the GPUs that Tidelane chose for it.

It knows nothing of drivers or runtimes. It asks the platform's own plug-in how to deliver those
GPUs, and gives the kubelet that answer unread: device nodes, mounts, variables or CDI names.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import msgspec

from tidelane.host.daemon import race
from tidelane.model.errors import Refused, TidelaneError
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.kubeconfig import load_rest_config
from tidelane.pools.kubernetes.client.objects import NAMESPACES, PODS, Object, Pod
from tidelane.pools.kubernetes.node import gpu_owners
from tidelane.pools.kubernetes.node.kubelet import Kubelet, call, device_ids, encode

log = logging.getLogger(__name__)

SLOTS = 2048
"""They stand for no GPU, and only make the kubelet call. Pods that share a GPU take one each."""
POLL_S = 0.5
PLATFORM_SOCKETS = ("nvidia-gpu.sock", "nvidiaGPU*.sock")
"""Those of NVIDIA's plug-in and of Google's."""


@dataclass(frozen=True)
class PluginConfig:
    node: str
    pool: str
    work_namespace: str
    agent_namespace: str
    kubelet_root: Path


class _Pods(msgspec.Struct):
    items: list[Pod]


async def serve(config: PluginConfig) -> None:
    api = Api(load_rest_config())
    try:
        plugin = DevicePlugin(api, config)
        await race(plugin.stay_registered(), plugin.publish_owners())
    finally:
        await api.close()


class DevicePlugin:
    def __init__(self, api: Api, config: PluginConfig) -> None:
        self._api, self._config, self._kubelet = api, config, Kubelet(config.kubelet_root)
        self._socket = self._kubelet.plugins / "tidelane.sock"
        self._served = Counter[str]()
        """How many of its containers have their GPUs, for the pod that was last admitted."""

    async def stay_registered(self) -> None:
        """A kubelet that starts removes every plug-in's socket, to make them register again."""
        methods = {
            "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(_no_options),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(_slots),
            "Allocate": grpc.unary_unary_rpc_method_handler(self._allocate),
        }
        service = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
        while True:
            # Without the platform's plug-in, every pod that came here would be rejected.
            while not await self._offered():
                await asyncio.sleep(POLL_S)
            server = grpc.aio.server(handlers=[service])
            server.add_insecure_port(f"unix:{self._socket}")
            await server.start()
            try:
                await self._kubelet.register(self._socket, label_keys.SLOT)
                print("Device plug-in ready", flush=True)
                while self._socket.exists() and await self._offered():
                    await asyncio.sleep(POLL_S)
            except grpc.RpcError as error:
                log.warning("cannot register with the kubelet: %s", error.details())
                await asyncio.sleep(POLL_S)
            finally:
                await server.stop(None)

    async def publish_owners(self) -> None:
        """While the kubelet does not answer, what it last said holds."""
        published = None
        while True:
            try:
                if (owners := await self._owners()) and owners != published:
                    gpu_owners.write(published := owners)
            except grpc.RpcError as error:
                if published != {}:
                    log.warning("the kubelet does not list pods' devices: %s", error.details())
                published = {}
            await asyncio.sleep(POLL_S)

    async def _offered(self) -> list[str]:
        try:
            return await self._kubelet.allocatable(label_keys.GPU)
        except grpc.RpcError:
            return []

    async def _owners(self) -> gpu_owners.Owners:
        owners = dict.fromkeys(await self._offered(), "")
        for pod in await self._kubelet.pods():
            for container in pod.containers:
                given = device_ids(container, label_keys.GPU)
                owners |= dict.fromkeys(given, f"{pod.namespace}/{pod.name}")
        return owners

    async def _allocate(self, _: bytes, context: Any) -> bytes:
        """The kubelet calls once for each container that asks, in the order of the manifest."""
        try:
            pod = await self._pod_in_admission()
            askers, served = _askers(pod), self._served[pod.uid]
            self._served = Counter({pod.uid: served + 1})
            ids = await self._gpus_of(pod, askers[served % len(askers)])
            request = encode("AllocateRequest", container_requests=[{"device_ids": ids}])
            return await call(self._platform(), "/v1beta1.DevicePlugin/Allocate", request)
        except (TidelaneError, grpc.RpcError) as error:
            cause = str(error) if isinstance(error, TidelaneError) else error.details()
            log.warning("a pod gets no GPU: %s", cause)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, cause)
            raise

    async def _pod_in_admission(self) -> Pod:
        """The call does not name it. But the kubelet admits one pod at a time, so it is the only
        one that the kubelet knows and that still lacks its slots.
        """
        query = {"fieldSelector": f"spec.nodeName={self._config.node}"}
        bound = msgspec.json.decode(await self._api.call("GET", PODS, query=query), type=_Pods)
        lacking = {
            (pod.namespace, pod.name, container.name)
            for pod in await self._kubelet.pods()
            for container in pod.containers
            if not device_ids(container, label_keys.SLOT)
        }
        found = [
            pod
            for pod in bound.items
            if not pod.finished
            if any((pod.metadata.namespace, pod.name, name) in lacking for name in _askers(pod))
        ]
        if len(found) != 1:
            raise Refused(f"{len(found)} pods could be the one that asks for {label_keys.SLOT}.")
        return found[0]

    async def _gpus_of(self, pod: Pod, container: str) -> list[str]:
        annotations, namespace = pod.metadata.annotations, pod.metadata.namespace
        named = annotations.get(label_keys.devices_of(container)) or annotations.get(
            label_keys.DEVICES
        )
        if named == "all" and namespace == self._config.agent_namespace:
            return gpu_owners.one_per_card(await self._offered())
        if not (named and await self._is_guarded(namespace)):
            raise Refused(
                f"Tidelane did not place this pod. Ask for {label_keys.GPU}, and add the label "
                f"{label_keys.QUEUE} in a namespace that has opted in."
            )
        owners = await self._owners()
        for id_ in (ids := named.split(",")):
            if not owners.get(id_, "").startswith(f"{self._config.work_namespace}/"):
                raise Refused(f"no holder has the GPU {id_} any more.")
        return ids

    async def _is_guarded(self, namespace: str) -> bool:
        """Only where the webhook guards them do a pod's annotations prove anything."""
        if namespace == self._config.work_namespace:
            return True
        answer = await self._api.call("GET", f"{NAMESPACES}/{namespace}")
        labels = msgspec.json.decode(answer, type=Object).metadata.labels
        return labels.get(label_keys.POOL) == self._config.pool

    def _platform(self) -> Path:
        folder = self._kubelet.plugins
        if sockets := [path for name in PLATFORM_SOCKETS for path in folder.glob(name)]:
            return max(sockets, key=lambda path: path.stat().st_mtime)
        raise Refused(
            f"{folder} has no socket of NVIDIA's or Google's device plug-in. For another "
            "plug-in, set the chart's gpuDelivery to variable."
        )


def _askers(pod: Pod) -> list[str]:
    containers = (*pod.spec.init_containers, *pod.spec.containers)
    return [c.name for c in containers if c.resources.requests.get(label_keys.SLOT, "0") != "0"]


async def _no_options(_: bytes, context: Any) -> bytes:
    return b""


async def _slots(_: bytes, context: Any) -> AsyncIterator[bytes]:
    slots = [{"id": str(number), "health": "Healthy"} for number in range(SLOTS)]
    yield encode("ListAndWatchResponse", devices=slots)
    await asyncio.Event().wait()
