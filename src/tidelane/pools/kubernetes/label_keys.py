"""The labels and annotations by which users, the webhook, the server and agents talk of pods."""

import re

PREFIX = "tidelane.dev/"
GPU = "nvidia.com/gpu"
SLOT = PREFIX + "gpu"
"""The resource of Tidelane's device plug-in, which a container asks for in place of `GPU`."""
OTHER_GPUS = re.compile(r"nvidia\.com/(mig-|gpu\.).+|amd\.com/gpu")
"""Resources for GPUs that no quota would count."""

# What users and admins write.
POOL = PREFIX + "pool"
"""On a node, the pool that may borrow it. On a namespace, the pool that takes its labelled pods."""
QUEUE = PREFIX + "queue"
GANG, GANG_SIZE, PODS_PER_NODE = PREFIX + "gang", PREFIX + "gang-size", PREFIX + "pods-per-node"
SPEC_FIELDS = {
    PREFIX + name.replace("_", "-"): name
    for name in (
        *("gpu", "gpu_memory", "priority", "tier", "preemption", "offload"),
        *("max_duration", "within", "prefer_within"),
    )
}
"""Annotations that stand for the fields of a job spec."""
PORT, MIN_AWAKE = PREFIX + "port", PREFIX + "min-awake"
SERVICE_FIELDS = {PREFIX + "concurrency": "concurrency", PREFIX + "idle-timeout": "idle_timeout"}
"""Those that a pod with `PORT` may have as well, which makes it a service."""
SETTINGS = frozenset(
    {GANG, GANG_SIZE, PODS_PER_NODE, PORT, MIN_AWAKE, *SPEC_FIELDS, *SERVICE_FIELDS}
)

VM_SETTINGS = frozenset(PREFIX + n for n in ("priority", "tier", "preemption", "max-duration"))
"""Those that a virtual machine may have."""

# What only Tidelane writes.
GATE = PREFIX + "placement"
HOLDER = PREFIX + "holder"
"""On a holder pod, its pool."""
PLACEHOLDER = PREFIX + "placeholder"
"""On a pod that makes a cluster autoscaler add a node, its pool."""
MADE_BY = PREFIX + "made-by"
"""On the pod of a Tidelane spec, its pool."""
ALLOCATION = PREFIX + "allocation"
WORKLOAD = PREFIX + "workload"
NODE = PREFIX + "node"
DEVICES = PREFIX + "devices"
"""All the pod's devices. Those of one container are under `devices_of` its name."""
TAKEN = PREFIX + "taken"
"""The GPU requests that the webhook took out, as `container=count,...`."""
CONTROL = PREFIX + "control"
"""Names the folder through which the pod and its agent talk."""
GRANT_MIB, EMULATED = PREFIX + "grant-mib", PREFIX + "emulated"
"""What `tidelane.torch` in a pod with a control folder must know of its devices."""
PODS = PREFIX + "pods"
"""On a workload that stands for users' pods, their uids."""
CONTROLLER = PREFIX + "controller"
"""On such a workload, what it has in common with those whose pods can stand in for its own."""
MIN_NODES = PREFIX + "min-nodes"
"""On a PyTorchJob's pod, how many pods its training needs."""

# What the chart writes on its pod templates.
AGENT_ACCOUNT, GATEWAY_ACCOUNT = PREFIX + "agent-account", PREFIX + "gateway-account"
DELIVERY = PREFIX + "gpu-delivery"
CONTROLLER_GANGS, INTERCEPT_PORTS = PREFIX + "controller-gangs", PREFIX + "intercept-ports"
HOST_PATHS, CONTROLS = PREFIX + "host-paths", PREFIX + "controls"


def devices_of(container: str) -> str:
    return f"devices.{PREFIX}{container}"


def is_reserved(key: str) -> bool:
    return key.startswith((PREFIX, devices_of(""))) and key != QUEUE and key not in SETTINGS
