"""Stands in for a platform's GPU device plug-in: gpu_plugin.py KUBELET_ROOT DEVICE_FOLDER COUNT

As Google's does, it offers `nvidia0` and so on, and delivers each as a device node. These are
all /dev/null under other names. It sets no variable, and nothing on the node would read one.
"""

import asyncio
import os
import stat
import sys
from pathlib import Path

import grpc

from tidelane.pools.kubernetes.node.kubelet import Kubelet, decode, encode, message_classes

kubelet, folder = Kubelet(Path(sys.argv[1])), Path(sys.argv[2])
NAMES = [f"nvidia{minor}" for minor in range(int(sys.argv[3]))]
AllocateResponse = message_classes(
    {
        "DeviceSpec": "container_path host_path permissions",
        "ContainerAllocateResponse": "envs:string mounts:string devices:DeviceSpec",
        "AllocateResponse": "container_responses:ContainerAllocateResponse",
    }
)["AllocateResponse"]


async def options(_, context):
    return b""


async def list_and_watch(_, context):
    yield encode("ListAndWatchResponse", devices=[{"id": n, "health": "Healthy"} for n in NAMES])
    await asyncio.Event().wait()


async def allocate(request, context):
    (container,) = decode("AllocateRequest", request).container_requests
    devices = [
        {"container_path": f"/dev/{name}", "host_path": str(folder / name), "permissions": "rw"}
        for name in container.device_ids
    ]
    return AllocateResponse(container_responses=[{"devices": devices}]).SerializeToString()


async def main():
    folder.mkdir(exist_ok=True)
    for path in (folder / name for name in NAMES if not (folder / name).exists()):
        os.mknod(path, stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(options),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    service = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server, socket = grpc.aio.server(handlers=[service]), kubelet.plugins / "nvidiaGPU-1.sock"
    server.add_insecure_port(f"unix:{socket}")
    await server.start()
    await kubelet.register(socket, "nvidia.com/gpu")
    await server.wait_for_termination()


asyncio.run(main())
