"""What the webhook makes of a labelled pod, or of the controller that will make such pods."""

import re
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from tidelane.model.errors import Refused
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.pools.kubernetes import label_keys, pod_patches
from tidelane.pools.kubernetes.annotations import (
    JOBSET,
    MAX_GANG,
    NO_GANG,
    read_gang,
    read_settings,
    replicated_job,
)
from tidelane.pools.kubernetes.client.objects import (
    VIRTUAL_MACHINE_INSTANCE,
    Json,
    mebibytes,
    milli,
)

_IGNORE_EVICTIONS = {
    "action": "Ignore",
    "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
}


@dataclass(frozen=True)
class Admission:
    runtime_class: str = ""
    """For clusters where the NVIDIA runtime is not the default."""
    controls: str = pod_patches.CONTROLS
    by_kubelet: bool = False
    """Whether GPUs come from Tidelane's device plug-in, and not by a variable."""

    def admit(self, kind: str, given: Json, earlier: Json | None) -> Json:
        """The object as it should be stored. Raises `Refused`."""
        if kind == "Pod":
            _check_metadata(given, earlier)
            if label_keys.QUEUE not in _metadata(given, "labels"):
                return given
            return (
                _applied_again(deepcopy(given), earlier)
                if earlier
                else self._gated(deepcopy(given))
            )
        if kind == "Job" and earlier:
            return _job_applied_again(deepcopy(given), earlier)
        if kind == "VirtualMachine":
            return _propagate_to_instance(deepcopy(given), earlier or {})
        if kind == "CronJob":
            return _propagate_to_jobs(deepcopy(given), earlier or {})
        return _propagate_to_template(kind, deepcopy(given), earlier or {})

    def _gated(self, pod: Json) -> Json:
        spec, annotations = pod["spec"], _metadata(pod, "annotations")
        pod["metadata"]["annotations"] = annotations
        if spec.get("nodeName"):
            raise Refused(
                "spec.nodeName: Tidelane chooses the node. Remove it, or select the node with "
                '"nodeSelector: {kubernetes.io/hostname: NAME}".'
            )
        _refuse_uncounted_gpus(spec)
        owners = pod["metadata"].get("ownerReferences") or ()
        if any(owner["kind"] == VIRTUAL_MACHINE_INSTANCE for owner in owners):
            annotations |= _settings_of_virtual_machine(annotations)
        counts = {container["name"]: _take_gpus(container) for container in spec["containers"]}
        if not any(counts.values()) and _asks_by_annotation(annotations):
            counts[_main_container(spec, annotations)] = 1
        counts = {name: count for name, count in counts.items() if count}
        annotations[label_keys.TAKEN] = ",".join(
            f"{name}={count}" for name, count in counts.items()
        )
        if label_keys.PORT not in annotations:
            _choose_preemption(spec, annotations)
        elif spec.get("hostNetwork"):
            raise Refused(
                f"spec.hostNetwork: {label_keys.PORT} needs a pod with a network of its own. "
                "Remove one of the two."
            )
        _note_min_nodes(pod)
        job = read_settings(annotations, sum(counts.values()))
        read_gang(annotations)

        users = [container for container in spec["containers"] if container["name"] in counts]
        for container in spec["containers"]:
            name = container["name"]
            own = label_keys.DEVICES if len(counts) == 1 else label_keys.devices_of(name)
            gpus = job.gpu.count if job.gpu and len(counts) == 1 else counts.get(name, 0)
            self._deliver(container, own, gpus if name in counts else 0)
        for container in spec.get("initContainers", ()):
            if (count := _take_gpus(container)) > (job.gpu.count if job.gpu else 0):
                raise Refused(
                    f"init container {container['name']}: it shares the GPUs of the pod's other "
                    f"containers, and they ask for fewer than its {count}. Ask for them there too."
                )
            self._deliver(container, label_keys.DEVICES, count)
        if job.offload != "none" and job.gpu:
            _add_offload_memory(spec, "spec.resources", job, job.gpu.count)
            for container in users:
                gpus = job.gpu.count if len(users) == 1 else counts[container["name"]]
                _add_offload_memory(container, f"container {container['name']}", job, gpus)
        if job.offload == "vmm":
            for container in users:
                pod_patches.set_variable(container, "TIDELANE_OFFLOAD", {"value": "vmm"})
        if job.offload in ("torch", "vmm"):
            pod_patches.mount_control(pod, users, self.controls)
        if self.runtime_class and users:
            spec.setdefault("runtimeClassName", self.runtime_class)
        spec.setdefault("schedulingGates", []).append({"name": label_keys.GATE})
        return pod

    def _deliver(self, container: Json, annotation: str, gpus: int) -> None:
        if gpus and self.by_kubelet:
            pod_patches.ask_kubelet(container, gpus)
        else:
            pod_patches.show_devices(container, annotation if gpus else None)


def _metadata(item: Json, kind: str) -> dict[str, str]:
    return item.get("metadata", {}).get(kind) or {}


def _check_metadata(pod: Json, earlier: Json | None) -> None:
    for kind in ("labels", "annotations"):
        old, new = _metadata(earlier or {}, kind), _metadata(pod, kind)
        for key in sorted(old.keys() | new.keys()):
            if old.get(key) == new.get(key):
                continue
            if key.startswith(label_keys.PREFIX) and key != label_keys.QUEUE and kind == "labels":
                raise Refused(
                    f"metadata.labels: {key} is not yours to set. Only {label_keys.QUEUE} is a "
                    "label; settings are annotations."
                )
            if label_keys.is_reserved(key):
                raise Refused(
                    f"metadata.{kind}: {key} is not yours to set. Remove it, or use one of: "
                    f"{', '.join(sorted(label_keys.SETTINGS))}."
                )
            if earlier and key.startswith(label_keys.PREFIX):
                raise Refused(f"metadata.{kind}: {key} cannot change. Make a new pod.")
    gate = {"name": label_keys.GATE}
    was_gated = bool(earlier and gate in earlier["spec"].get("schedulingGates", ()))
    if was_gated != (gate in pod["spec"].get("schedulingGates", ())):
        raise Refused(
            f"spec.schedulingGates: only Tidelane sets and lifts {label_keys.GATE}. "
            '"kubectl describe pod" says why a pod waits.'
        )


def _applied_again(pod: Json, earlier: Json) -> Json:
    """`kubectl apply` puts back what was changed at admission, and resources may not change."""
    if label_keys.TAKEN not in _metadata(earlier, "annotations"):
        return pod
    taken, spec, before = (
        _metadata(earlier, "annotations")[label_keys.TAKEN],
        pod["spec"],
        earlier["spec"],
    )
    asked = {container["name"]: _take_gpus(container) for container in spec["containers"]}
    if any(count and f"{name}={count}" not in taken.split(",") for name, count in asked.items()):
        raise Refused(f"spec.containers: a pod's {label_keys.GPU} cannot change. Make a new pod.")
    for container in spec.get("initContainers", ()):
        _take_gpus(container)
    if _metadata(pod, "annotations").get(label_keys.PREFIX + "offload", "none") != "none":
        for new, old in zip(
            (spec, *spec["containers"]), (before, *before["containers"]), strict=False
        ):
            if grown := old.get("resources", {}).get("limits", {}).get("memory"):
                new.setdefault("resources", {}).setdefault("limits", {})["memory"] = grown
    return pod


def _copy_metadata(owner: Json, earlier: Json, template: Json) -> None:
    """A controller's label and annotations go to its template, and leave it when they leave."""
    metadata = template.setdefault("metadata", {})
    for part in ("labels", "annotations"):
        own, before = (_for_pods(each, part) for each in (owner, earlier))
        if own or before:
            kept = _metadata(template, part).items() - before.items()
            metadata[part] = dict(sorted(kept)) | own


def _propagate_to_jobs(owner: Json, earlier: Json) -> Json:
    _copy_metadata(owner, earlier, job := owner["spec"]["jobTemplate"])
    _propagate_to_template(
        "Job", deepcopy(job), {}
    )  # Only to refuse now what each Job would be refused for.
    return owner


def _propagate_to_instance(machine: Json, earlier: Json) -> Json:
    """KubeVirt hands the template's labels and annotations on to the instance and to its pod."""
    _copy_metadata(machine, earlier, template := machine["spec"]["template"])
    if label_keys.QUEUE in _metadata(template, "labels"):
        _check_metadata({"metadata": template["metadata"], "spec": {}}, None)
        read_settings(_settings_of_virtual_machine(_metadata(template, "annotations")), 0)
    return machine


def _settings_of_virtual_machine(annotations: dict[str, str]) -> dict[str, str]:
    """A guest has its GPUs whole and to itself, so shutting down is its only way to give way."""
    given = {key: text for key, text in annotations.items() if key in label_keys.SETTINGS}
    if unfit := sorted(given.keys() - label_keys.VM_SETTINGS):
        raise Refused(
            f"metadata.annotations: {unfit[0]} does not apply to a virtual machine. Remove it, or "
            f"use one of: {', '.join(sorted(label_keys.VM_SETTINGS))}."
        )
    if given.setdefault(key := label_keys.PREFIX + "preemption", "evict") == "suspend":
        raise Refused(f'{key}: a virtual machine cannot be paused. Write "evict" or "never".')
    return given


def _propagate_to_template(kind: str, owner: Json, earlier: Json) -> Json:
    spec = owner["spec"]
    _copy_metadata(owner, earlier, spec["template"])
    if label_keys.QUEUE not in _metadata(spec["template"], "labels"):
        return owner
    gang = _metadata(spec["template"], "annotations").get(label_keys.GANG)
    if gang is None and kind == "Job":
        _gang_replicated_job(spec)
    elif gang not in (None, NO_GANG):
        _prepare_gang(kind, spec)
    if kind == "Job":
        _ignore_evictions(spec)
    # A pod that is refused later shows only in its controller's events, so refuse it now.
    Admission().admit("Pod", spec["template"], None)
    return owner


def _for_pods(owner: Json, part: str) -> dict[str, str]:
    """Misspelt ones too, which are then refused as they are on a pod."""
    return {
        key: text
        for key, text in _metadata(owner, part).items()
        if key.startswith(label_keys.PREFIX)
    }


def _prepare_gang(kind: str, spec: Json) -> None:
    """A gang that its controller would never complete would stay gated for good."""
    annotations = _metadata(spec["template"], "annotations")
    if kind == "Job" and label_keys.GANG_SIZE not in annotations:
        at_once = spec.get("parallelism", 1)
        in_all = spec.get("completions") or at_once
        if 0 < at_once < in_all and in_all % at_once:
            raise Refused(
                f"spec.completions: the last {in_all % at_once} would wait for a gang of "
                f"{at_once} for ever. Make it a multiple of spec.parallelism."
            )
        annotations[label_keys.GANG_SIZE] = str(min(at_once, in_all))
    if kind == "StatefulSet" and spec.get("podManagementPolicy") != "Parallel":
        raise Refused(
            "spec.podManagementPolicy: the first pod would wait for its gang, and the others for "
            'the first pod. Write "Parallel".'
        )


def _gang_replicated_job(spec: Json) -> None:
    """Not the whole JobSet, since one of its replicated jobs may wait for another to end."""
    labels, at_once = _metadata(spec["template"], "labels"), spec.get("parallelism", 1)
    jobs = labels.get(JOBSET + "replicatedjob-replicas", "")
    size = int(jobs) * at_once if jobs.isdecimal() else 0
    name = replicated_job(labels)
    if name and 1 < size <= MAX_GANG and (spec.get("completions") or at_once) == at_once:
        own = _metadata(spec["template"], "annotations")
        gang = {label_keys.GANG: name, label_keys.GANG_SIZE: str(size)}
        spec["template"]["metadata"]["annotations"] = gang | own


def _note_min_nodes(pod: Json) -> None:
    """Kubeflow tells a PyTorchJob's size only to torchrun, as `N` or as `MIN:MAX`."""
    for container in pod["spec"]["containers"]:
        for variable in container.get("env") or ():
            count = re.fullmatch(r"([0-9]{1,3})(:[0-9]+)?", variable.get("value", ""))
            if count and variable["name"] == "PET_NNODES":
                pod["metadata"]["annotations"][label_keys.MIN_NODES] = count[1]


def _job_applied_again(job: Json, earlier: Json) -> Json:
    """`kubectl apply` puts back what was changed at admission, and these fields may not change."""
    if _IGNORE_EVICTIONS in earlier["spec"].get("podFailurePolicy", {}).get("rules", ()):
        _ignore_evictions(job["spec"])
    return job


def _ignore_evictions(job: Json) -> None:
    """Kubernetes allows a failure policy only for pods that are not restarted in place."""
    if job["template"]["spec"].get("restartPolicy") == "Never":
        rules: list[Any] = job.setdefault("podFailurePolicy", {}).setdefault("rules", [])
        conditions = (c for rule in rules for c in rule.get("onPodConditions") or ())
        if not any(condition["type"] == "DisruptionTarget" for condition in conditions):
            rules.insert(0, _IGNORE_EVICTIONS)
        job["podReplacementPolicy"] = "Failed"  # The only one that goes with a failure policy.


def _take_gpus(container: Json) -> int:
    """The holder has the node's GPUs, so a pod that asked for some could never be bound."""
    resources = container.get("resources", {})
    asked = [resources.get(kind, {}).pop(label_keys.GPU, "0") for kind in ("requests", "limits")]
    count, part = divmod(max(milli(amount) for amount in asked), 1000)
    if part:
        raise Refused(
            f"container {container['name']}: {label_keys.GPU} counts whole GPUs. For part of one, "
            f'remove it and write the annotation "{label_keys.PREFIX}gpu: 0.5".'
        )
    return count


def _refuse_uncounted_gpus(spec: Json) -> None:
    way_out = f"Ask for {label_keys.GPU}, or remove the label {label_keys.QUEUE}."
    if spec.get("resourceClaims"):
        raise Refused(f"spec.resourceClaims: no quota can count what a claim is given. {way_out}")
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        for name, amount in container.get("resources", {}).get("limits", {}).items():
            if label_keys.OTHER_GPUS.fullmatch(name) and milli(amount):
                raise Refused(
                    f"container {container['name']}: Tidelane does not schedule {name}. {way_out}"
                )


def _main_container(spec: Json, annotations: dict[str, str]) -> str:
    """The one that `kubectl logs` would show. Argo Workflows names it, and puts its own first."""
    names: list[str] = [container["name"] for container in spec["containers"]]
    likely = (annotations.get("kubectl.kubernetes.io/default-container"), "main")
    return next((name for name in likely if name and name in names), names[0])


def _asks_by_annotation(annotations: dict[str, str]) -> bool:
    return any(label_keys.PREFIX + name in annotations for name in ("gpu", "gpu-memory"))


def _choose_preemption(spec: Json, annotations: dict[str, str]) -> None:
    """A paused container fails its probes, and the kubelet kills it."""
    key = label_keys.PREFIX + "preemption"
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        probe = next((p for p in ("livenessProbe", "startupProbe") if p in container), None)
        if probe and annotations.setdefault(key, "evict") == "suspend":
            raise Refused(
                f"container {container['name']}: its {probe} would kill it while it is paused. "
                f'Remove the probe, or write "{key}: evict".'
            )


def _add_offload_memory(limited: Json, place: str, job: WorkloadSpec, gpus: int) -> None:
    limits = limited.get("resources", {}).get("limits", {})
    if "memory" not in limits:
        return
    if job.gpu_memory is None:
        raise Refused(
            f"{place}: its memory limit must also cover the GPU state that "
            f'it offloads. Say how much that is with "{label_keys.PREFIX}gpu-memory: 40GiB".'
        )
    limits["memory"] = f"{mebibytes(milli(limits['memory'])) + gpus * job.gpu_memory}Mi"
