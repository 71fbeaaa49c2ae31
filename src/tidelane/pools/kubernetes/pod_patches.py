"""The parts of a pod's manifest that connect it to Tidelane, whoever wrote the rest."""

import secrets
import zlib

from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.objects import Json

CONTROLS = "/var/lib/tidelane/controls"
"""On a node, where the agent links each pod's name for its control folder to the real one."""
CONTROL_MOUNT = "/var/run/tidelane"
_CONTROL_VOLUME = "tidelane-control"
_PORTS = range(10_000, 20_000)


def port_of(allocation: str) -> int:
    """A replica's port. Its agent works it out too, and pods may share the node's network."""
    return _PORTS[zlib.crc32(allocation.encode()) % len(_PORTS)]


def show_devices(container: Json, annotation: str | None) -> None:
    """The annotation is read when the container starts, so it can be written after admission.

    Images often say NVIDIA_VISIBLE_DEVICES=all, so a container without GPUs must say otherwise.
    """
    if annotation:
        set_variable(container, "NVIDIA_VISIBLE_DEVICES", _from(annotation))
        set_variable(container, "CUDA_VISIBLE_DEVICES", _from(annotation))
    else:
        set_variable(container, "NVIDIA_VISIBLE_DEVICES", {"value": "void"})


def ask_kubelet(container: Json, gpus: int) -> None:
    """The platform sets the variable if it needs it, and a container's own would override that."""
    resources = container.setdefault("resources", {})
    for kind in ("requests", "limits"):
        resources.setdefault(kind, {})[label_keys.SLOT] = str(gpus)
    if env := container.get("env"):
        container["env"] = [each for each in env if each["name"] != "NVIDIA_VISIBLE_DEVICES"]


def set_variable(container: Json, name: str, source: Json) -> None:
    """It goes first, so that other variables can refer to it."""
    others = [variable for variable in container.get("env") or () if variable["name"] != name]
    container["env"] = [{"name": name, **source}, *others]


def mount_control(pod: Json, containers: list[Json], controls: str) -> None:
    """The kubelet waits for the folder, so the containers cannot start before it is filled."""
    name = secrets.token_hex(16)
    pod["metadata"]["annotations"][label_keys.CONTROL] = name
    source = {"path": f"{controls}/{name}", "type": "Directory"}
    pod["spec"].setdefault("volumes", []).append({"name": _CONTROL_VOLUME, "hostPath": source})
    for container in containers:
        mount = {"name": _CONTROL_VOLUME, "mountPath": CONTROL_MOUNT}
        container.setdefault("volumeMounts", []).append(mount)
        own = (v.get("value") for v in container.get("env") or () if v["name"] == "PYTHONPATH")
        paths = ":".join(filter(None, (f"{CONTROL_MOUNT}/site", *own)))
        set_variable(container, "PYTHONPATH", {"value": paths})
        set_variable(container, "TIDELANE_CONTROL", {"value": CONTROL_MOUNT})
        set_variable(container, "TIDELANE_SAVED", {"value": f"{CONTROL_MOUNT}/saved"})
        set_variable(container, "TIDELANE_GPU_MEMORY_MIB", _from(label_keys.GRANT_MIB))
        set_variable(container, "TIDELANE_EMULATED", _from(label_keys.EMULATED))


def affinity_for(node: str, affinity: Json) -> Json:
    """By name and not by host name label: kube-scheduler then looks at no other node."""
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    own = affinity.get("nodeAffinity", {})
    only = {"key": "metadata.name", "operator": "In", "values": [node]}
    terms = [
        {**term, "matchFields": [*term.get("matchFields", ()), only]}
        for term in own.get(required, {}).get("nodeSelectorTerms") or [{}]
    ]
    return {**affinity, "nodeAffinity": {**own, required: {"nodeSelectorTerms": terms}}}


def _from(annotation: str) -> Json:
    return {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}}}
