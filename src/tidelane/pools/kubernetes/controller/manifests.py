"""The pod for an allocation of a Tidelane spec, and the patch that sends any pod to its devices."""

import re
from collections.abc import Iterable, Sequence
from copy import deepcopy
from pathlib import PurePosixPath
from typing import NamedTuple

from tidelane.agent import checkpoints
from tidelane.agent.offload import vllm, vmm
from tidelane.model.errors import Refused
from tidelane.model.protocol import Launch
from tidelane.model.records import Allocation
from tidelane.model.specs.container import Volume
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.pools.kubernetes import label_keys, pod_patches
from tidelane.pools.kubernetes.client.objects import Json, Node, Pod, PodTemplate
from tidelane.pools.kubernetes.controller.node_capacity import resource_name

HEADLESS_SERVICE = "gang"


def pod_for(
    launch: Launch,
    spec: WorkloadSpec,
    id_: str,
    gang: Sequence[Allocation],
    node: Node,
    template: PodTemplate,
) -> Json:
    """Gated, like a user's pod. Raises `Refused`."""
    if launch.spec.outputs:
        raise Refused("a pod cannot keep outputs. Remove them, and write the results to a volume")
    if launch.spec.checkpoints:
        raise Refused("a pod cannot send its checkpoints to a bucket. Keep them on a volume")
    if cached := [mount.dataset for mount in launch.data if not mount.folder]:
        raise Refused(f"a pod cannot use a node's cache. Give {cached[0]} a folder at this site")
    pool = node.metadata.labels[label_keys.POOL]
    pod = deepcopy(template.template)
    metadata, body = pod.setdefault("metadata", {}), pod["spec"]
    metadata["name"] = _pod_name(launch.name, id_)
    metadata.setdefault("labels", {}).update({label_keys.MADE_BY: pool, label_keys.ALLOCATION: id_})
    metadata.setdefault("annotations", {})[label_keys.WORKLOAD] = launch.workload
    # `kubectl drain` refuses to evict a pod that has no controller.
    owner = {"apiVersion": "v1", "kind": "PodTemplate", "name": template.name, "uid": template.uid}
    metadata["ownerReferences"] = [{**owner, "controller": True}]
    body |= {
        "hostname": _label(id_),
        "subdomain": HEADLESS_SERVICE,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": max(-(-launch.grace_ns // 10**9), 1),
        "schedulingGates": [{"name": label_keys.GATE}],
    }
    main = body["containers"][0]
    main["image"] = spec.image or main["image"]
    if launch.command:
        main["command"] = [_literal(word) for word in launch.command]
    if launch.workdir:
        main["workingDir"] = launch.workdir
    main["resources"] = _resources(launch, spec, node)
    host_paths = template.metadata.annotations.get(label_keys.HOST_PATHS, "").split(",")
    _mount(body, main, spec, {mount.folder for mount in launch.data}, host_paths)

    env = dict(launch.env)
    if launch.is_service:
        env["PORT"] = str(pod_patches.port_of(id_))
    if spec.offload == "vllm":
        env |= vllm.ENV
    if spec.offload == "vmm":
        env |= vmm.environment(launch)
    # Nothing else of a pod outlives it.
    if not launch.is_service and (kept := [v.target for v in spec.mounts() if not v.read_only]):
        folder = PurePosixPath(kept[0], checkpoints.IN_VOLUME, launch.checkpoint_name)
        env.setdefault(checkpoints.VARIABLE, str(folder))
    if (len(gang) > 1 or not launch.is_service) and not body.get("hostNetwork"):
        env |= _rendezvous(env, gang, template.metadata.namespace) | spec.env
    for name, value in env.items():
        secret = {"secretKeyRef": {"name": metadata["name"], "key": _secret_key(spec, name)}}
        source = {"valueFrom": secret} if name in spec.secrets else {"value": _literal(value)}
        pod_patches.set_variable(main, name, source)
    if launch.devices and template.metadata.annotations.get(label_keys.DELIVERY) == "kubelet":
        pod_patches.ask_kubelet(main, len(launch.devices))
        own = ",".join(map(str, range(len(launch.devices))))
        pod_patches.set_variable(main, "CUDA_VISIBLE_DEVICES", {"value": own})
    else:
        pod_patches.show_devices(main, label_keys.DEVICES if launch.devices else None)
    if spec.offload in ("torch", "vmm") or env.get("TIDELANE_AUTO_RESUME") == "1":
        controls = template.metadata.annotations.get(label_keys.CONTROLS, pod_patches.CONTROLS)
        pod_patches.mount_control(pod, [main], controls)
    return pod


def secret_for(launch: Launch, spec: WorkloadSpec, pod: Pod) -> Json:
    """Whoever may read pods must not read these. It goes when its pod does."""
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
    values = {name: launch.env[name] for name in spec.secrets if name in launch.env}
    return {
        "metadata": {"name": pod.name, "ownerReferences": [owner]},
        "immutable": True,
        "stringData": {_secret_key(spec, name): value for name, value in values.items()},
    }


class Place(NamedTuple):
    """Stands for an allocation where no server has made one."""

    id: str
    workload: str
    node: str


def pin(
    pod: Pod,
    allocation: Allocation | Place,
    node: Node,
    devices: Sequence[str],
    tolerations: list[Json],
) -> Json:
    """One write names the devices and the node and lifts the gate, which cannot be put back."""
    annotations = {
        label_keys.WORKLOAD: allocation.workload,
        label_keys.NODE: allocation.node,
        label_keys.DEVICES: ",".join(devices),
    }
    if len(pod.taken) > 1:
        for container, count in pod.taken.items():
            annotations[label_keys.devices_of(container)] = ",".join(devices[:count])
            devices = devices[count:]
    own = list(pod.spec.tolerations)
    return {
        "metadata": {
            "uid": pod.uid,
            "labels": {label_keys.ALLOCATION: allocation.id},
            "annotations": annotations,
        },
        "spec": {
            "schedulingGates": None,
            "affinity": pod_patches.affinity_for(node.name, pod.spec.affinity),
            "tolerations": own + [each for each in tolerations if each not in own],
        },
    }


def _pod_name(name: str, allocation: str) -> str:
    return f"{_label(name)[:30].strip('-') or 'work'}-{_label(allocation)}"


def _label(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def _literal(text: str) -> str:
    """Kubernetes would fill in `$(NAME)`, and read `$$` as `$`."""
    return text.replace("$", "$$")


def _secret_key(spec: WorkloadSpec, variable: str) -> str:
    return str(sum(name < variable for name in spec.secrets))


def _rendezvous(env: dict[str, str], gang: Sequence[Allocation], namespace: str) -> dict[str, str]:
    """A pod has an address of its own, so the first member is found by name and not by its node."""
    alone = env["PET_NNODES"] == "1"
    host = "127.0.0.1" if alone else f"{_label(gang[0].id)}.{HEADLESS_SERVICE}.{namespace}.svc"
    moved = {"MASTER_ADDR": host, "PET_MASTER_ADDR": host}
    if "PET_RDZV_ENDPOINT" in env:
        moved["PET_RDZV_ENDPOINT"] = f"{host}:{env['MASTER_PORT']}"
    return moved


def _resources(launch: Launch, spec: WorkloadSpec, node: Node) -> Json:
    offered = {resource_name(name): name for name in node.status.allocatable if "/" in name}
    limits = {offered[k]: str(count) for k, count in spec.resources.items() if k in offered}
    requests = {"cpu": f"{launch.cpu_milli}m", "memory": f"{launch.memory_mib}Mi"}
    if launch.memory_mib:
        offloaded_mib = launch.gpu_memory_mib * len(launch.devices) * (spec.offload != "none")
        limits["memory"] = f"{launch.memory_mib + offloaded_mib + (spec.shared_memory or 0)}Mi"
    return {"requests": requests, "limits": limits}


def _mount(
    body: Json, main: Json, spec: WorkloadSpec, data: set[str], host_paths: Iterable[str]
) -> None:
    volumes, mounts = body.setdefault("volumes", []), main.setdefault("volumeMounts", [])
    allowed = list(filter(None, host_paths))
    folders = sorted(data - {volume.target for volume in spec.mounts()})
    for number, volume in enumerate(spec.mounts() + [Volume(f, f, True) for f in folders]):
        if not volume.on_host:
            source: Json = {"persistentVolumeClaim": {"claimName": volume.source}}
        elif any(PurePosixPath(volume.source).is_relative_to(path) for path in allowed):
            source = {"hostPath": {"path": volume.source}}
        else:
            raise Refused(
                f"volumes: this cluster does not open {volume.source} to pods. Use a "
                "PersistentVolumeClaim, or ask an admin to list it in the chart's work.hostPaths."
            )
        name = f"volume-{number}"
        volumes.append({"name": name, **source})
        mounts.append({"name": name, "mountPath": volume.target, "readOnly": volume.read_only})
    if spec.shared_memory:
        memory = {"medium": "Memory", "sizeLimit": f"{spec.shared_memory}Mi"}
        volumes.append({"name": "shared-memory", "emptyDir": memory})
        mounts.append({"name": "shared-memory", "mountPath": "/dev/shm"})
