"""A workload as rules see it: flat for Tidelane's own, and as a pod for those of Kubernetes."""

import posixpath
from collections.abc import Mapping
from typing import Any

from tidelane.model.amounts import Span
from tidelane.model.identity import Identity
from tidelane.model.shape import shape_of
from tidelane.model.specs.container import Volume
from tidelane.model.specs.workloads import JobSpec, ServiceSpec, WorkloadSpec
from tidelane.model.units import SECOND, WHOLE_GPU, format_milli, format_size, parse_duration

NAMESPACE_LABEL = "kubernetes.io/metadata.name"
_ADDED = ("owner", "groups", "gpus", "models")


def workload_fields() -> list[str]:
    return sorted({*JobSpec.model_fields, *ServiceSpec.model_fields, *_ADDED})


def workload_subject(owner: Identity, spec: WorkloadSpec) -> dict[str, Any]:
    """Durations are seconds, sizes are MiB, and a range is its upper end."""
    view = spec.model_dump(mode="json", exclude_none=True)
    for name, written in view.items():
        value = getattr(spec, name)
        if isinstance(written, str) and isinstance(value, int):
            view[name] = value if written.endswith("iB") else parse_duration(written) // SECOND
        elif isinstance(value, Span):
            view[name] = value.max
    shape = shape_of(spec)
    milli = shape.gpus * (shape.milli or WHOLE_GPU)
    if isinstance(spec, JobSpec):
        view["array"] = len(spec.array_indexes()) or 1
    view |= {
        "owner": owner.user,
        "groups": list(owner.groups),
        "gpu": format_milli(milli),
        "gpus": format_milli(milli * spec.nodes.max * view.get("replicas", 1)),
        "models": list(shape.models),
    }
    if isinstance(spec.run, tuple):
        view["run"] = " ".join(spec.run)
    return {"workload": view}


def pod_subject(owner: Identity, pod: Mapping[str, Any]) -> dict[str, Any]:
    """What the API server would give a policy if this pod were created."""
    metadata = pod.get("metadata", {})
    namespace = metadata.get("namespace", "default")
    kind = {"group": "", "version": "v1", "kind": "Pod"}
    resource = {"group": "", "version": "v1", "resource": "pods"}
    return {
        "object": dict(pod),
        "oldObject": None,
        "params": None,
        "namespaceObject": {
            "metadata": {"name": namespace, "labels": {NAMESPACE_LABEL: namespace}}
        },
        "request": {
            "operation": "CREATE",
            "name": metadata.get("name", ""),
            "namespace": namespace,
            "kind": kind,
            "requestKind": kind,
            "resource": resource,
            "requestResource": resource,
            "dryRun": False,
            "userInfo": {"username": owner.user, "groups": [*owner.groups, "system:authenticated"]},
        },
    }


def pod_of(spec: WorkloadSpec) -> dict[str, Any]:
    """One member or replica. As in Kubernetes, what is empty is left out."""
    job = spec if isinstance(spec, JobSpec) else None
    counted = {name: str(count) for name, count in spec.resources.items()}
    limits = _given(
        {
            "cpu": spec.cpu and (f"{spec.cpu}m" if spec.cpu % 1000 else str(spec.cpu // 1000)),
            "memory": spec.memory and format_size(spec.memory).removesuffix("B"),
            "nvidia.com/gpu": (gpus := shape_of(spec).gpus) and str(gpus),
            **counted,
        }
    )
    variables: list[dict[str, Any]] = [_given({"name": k, "value": v}) for k, v in spec.env.items()]
    for name, values in job.sweep.items() if job else ():
        variables += (_given({"name": name, "value": value}) for value in values)
    variables += (
        {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": "value"}}}
        for name, secret in spec.secrets.items()
    )
    volumes = {f"volume-{index}": volume for index, volume in enumerate(spec.mounts())}
    container = {
        "name": "main",
        "command": ["/bin/sh", "-c", spec.run]
        if isinstance(spec.run, str)
        else [*(spec.run or ())],
        "workingDir": spec.workdir,
        "env": variables,
        "volumeMounts": [
            _given({"name": name, "mountPath": volume.target, "readOnly": volume.read_only})
            for name, volume in volumes.items()
        ],
        "ports": job and job.port and [{"containerPort": job.port, "protocol": "TCP"}],
    }
    resources = _given({"requests": limits, "limits": limits})
    pod = {
        "containers": [_given(container) | {"image": spec.image or "", "resources": resources}],
        "volumes": [{"name": name, **_source(volume)} for name, volume in volumes.items()],
        "nodeSelector": spec.selector,
        "activeDeadlineSeconds": job and job.max_duration and job.max_duration // SECOND,
        "restartPolicy": "Never" if job else "Always",
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": _given({"name": spec.name, "namespace": spec.queue, "labels": spec.labels}),
        "spec": _given(pod)
        | {"priority": spec.priority, "terminationGracePeriodSeconds": spec.grace // SECOND},
    }


def _source(volume: Volume) -> dict[str, Any]:
    if volume.on_host:  # In one spelling, so that `//etc/.` does not pass a ban on `/etc`.
        return {"hostPath": {"path": posixpath.normpath("/" + volume.source.lstrip("/"))}}
    return {"persistentVolumeClaim": {"claimName": volume.source}}


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
