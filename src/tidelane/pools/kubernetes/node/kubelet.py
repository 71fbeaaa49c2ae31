"""The kubelet's two gRPC interfaces on a node: device plug-ins, and the list of pods' devices."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory

CALL_TIMEOUT_S = 10.0


def message_classes(messages: Mapping[str, str]) -> dict[str, Any]:
    """From each message's fields in the order of their numbers, as `name` or `name:Type`.

    A field with a type repeats. One without is a single string.
    """
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="kubelet.proto", syntax="proto3")
    for message, fields in messages.items():
        declared = file.message_type.add(name=message).field
        for number, (name, _, kind) in enumerate((f.partition(":") for f in fields.split()), 1):
            label = field.LABEL_REPEATED if kind else field.LABEL_OPTIONAL
            typed = {"type_name": kind} if kind in messages else {"type": field.TYPE_STRING}
            declared.add(name=name, number=number, label=label, **typed)
    return dict(message_factory.GetMessages([file]))


_MESSAGES = message_classes(
    {
        # deviceplugin/v1beta1
        "RegisterRequest": "version endpoint resource_name",
        "Device": "id health",
        "ListAndWatchResponse": "devices:Device",
        "ContainerAllocateRequest": "device_ids:string",
        "AllocateRequest": "container_requests:ContainerAllocateRequest",
        # podresources/v1
        "ContainerDevices": "resource_name device_ids:string",
        "ContainerResources": "name devices:ContainerDevices",
        "PodResources": "name namespace containers:ContainerResources",
        "ListPodResourcesResponse": "pod_resources:PodResources",
        "AllocatableResourcesResponse": "devices:ContainerDevices",
    }
)


def encode(message: str, **fields: object) -> bytes:
    return bytes(_MESSAGES[message](**fields).SerializeToString())


def decode(message: str, data: bytes) -> Any:
    return _MESSAGES[message].FromString(data)


async def call(socket: Path, method: str, request: bytes = b"") -> bytes:
    """Raises `grpc.RpcError`."""
    # Go's servers refuse the default authority, which is the socket's path.
    options = [("grpc.default_authority", "localhost")]
    async with grpc.aio.insecure_channel(f"unix:{socket}", options) as channel:
        return bytes(await channel.unary_unary(method)(request, timeout=CALL_TIMEOUT_S))


class Kubelet:
    def __init__(self, root: Path) -> None:
        self.plugins = root / "device-plugins"
        self._pod_resources = root / "pod-resources/kubelet.sock"

    async def register(self, socket: Path, resource: str) -> None:
        request = encode(
            "RegisterRequest", version="v1beta1", endpoint=socket.name, resource_name=resource
        )
        await call(self.plugins / "kubelet.sock", "/v1beta1.Registration/Register", request)

    async def pods(self) -> list[Any]:
        """With the one that it is admitting, and without those that it has yet to come to."""
        answer = await call(self._pod_resources, "/v1.PodResourcesLister/List")
        return list(decode("ListPodResourcesResponse", answer).pod_resources)

    async def allocatable(self, resource: str) -> list[str]:
        answer = await call(self._pod_resources, "/v1.PodResourcesLister/GetAllocatableResources")
        return device_ids(decode("AllocatableResourcesResponse", answer), resource)


def device_ids(container: Any, resource: str) -> list[str]:
    listed = (devices for devices in container.devices if devices.resource_name == resource)
    return [id_ for devices in listed for id_ in devices.device_ids]
