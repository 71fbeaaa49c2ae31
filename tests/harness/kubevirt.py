"""KubeVirt's two resources on the real API server, and a stand-in for its virt-controller.

The definitions check no fields. The stand-in does what `syncRunStrategy` and the pod template of
kubevirt/kubevirt do, as far as Tidelane can see it. No guest runs.
"""

import threading
from collections import Counter
from contextlib import suppress

from harness.installation import path_of
from harness.kubernetes import BUSYBOX
from harness.kubernetes_calls import NO_ANSWER, ApiError
from harness.live import until

GROUP = "/apis/kubevirt.io/v1"
H100 = "nvidia.com/GH100_H100_SXM5_80GB"
NIC = "mellanox.com/cx7"
SCHEDULABLE = {"kubevirt.io/schedulable": "true"}
KVM = "devices.kubevirt.io/kvm"
_FINALIZER = "kubevirt.io/foregroundDeleteVirtualMachine"


def define_resources(kubernetes):
    for kind in ("VirtualMachine", "VirtualMachineInstance"):
        plural = f"{kind.lower()}s"
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        version["schema"] = {"openAPIV3Schema": schema}
        if kind == "VirtualMachine":
            version["subresources"] = {"status": {}}
        spec = {"group": "kubevirt.io", "scope": "Namespaced", "versions": [version]}
        definition = {
            "metadata": {"name": f"{plural}.kubevirt.io"},
            "spec": {**spec, "names": {"kind": kind, "plural": plural}},
        }
        definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        kubernetes.request("POST", definitions, definition)

    def are_served():
        with suppress(ApiError):
            kinds = ("virtualmachines", "virtualmachineinstances")
            return all(kubernetes.request("GET", f"{GROUP}/{kind}") for kind in kinds)

    until(are_served)


def offer(kubernetes, node, resources):
    """What virt-handler and the device plug-ins make of a node."""
    room = {KVM: "1k"} | {name: str(count) for name, count in resources.items()}
    status = {"capacity": room, "allocatable": room}
    kubernetes.request("PATCH", f"/api/v1/nodes/{node}/status", {"status": status})
    kubernetes.request("PATCH", f"/api/v1/nodes/{node}", {"metadata": {"labels": SCHEDULABLE}})


def machine(name, gpus=(H100,), host_devices=(), queue="default", run=None, cpu=2, **annotations):
    """A VirtualMachine as users write them. `run` has its `runStrategy` or its `running`."""
    devices = {
        kind: [{"name": f"{kind}{n}", "deviceName": each} for n, each in enumerate(resources)]
        for kind, resources in (("gpus", gpus), ("hostDevices", host_devices))
    }
    domain = {"devices": devices, "resources": {"requests": {"cpu": str(cpu), "memory": "8Gi"}}}
    return {
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachine",
        "metadata": {
            "name": name,
            "labels": {"tidelane.dev/queue": queue} if queue else {},
            "annotations": {f"tidelane.dev/{key}": text for key, text in annotations.items()},
        },
        "spec": {**(run or {"runStrategy": "Always"}), "template": {"spec": {"domain": domain}}},
    }


class VirtController:
    """For one namespace, while it is entered."""

    def __init__(self, kubernetes, namespace):
        self._kubernetes, self._namespace = kubernetes, namespace
        self.machines = f"{GROUP}/namespaces/{namespace}/virtualmachines"
        self.instances = f"{GROUP}/namespaces/{namespace}/virtualmachineinstances"
        self.slow_guests = set()
        """The machines whose shutdown does not end until they are taken out of this."""
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._thread.join()

    def listed(self, path):
        items = self._kubernetes.request("GET", path)["items"]
        return {each["metadata"]["name"]: each for each in items}

    def start(self, name):
        """What `virtctl start` does to a machine whose strategy is Manual."""
        self._set_status(name, {"stateChangeRequests": [{"action": "Start"}]})

    def stop(self, name):
        """What `virtctl stop` does. Its request replaces any earlier ones."""
        if self.listed(self.machines)[name]["spec"]["runStrategy"] in ("Always", "Once"):
            halted = {"spec": {"runStrategy": "Halted"}}
            self._kubernetes.request("PATCH", f"{self.machines}/{name}", halted)
        else:
            uid = self.listed(self.instances)[name]["metadata"]["uid"]
            self._set_status(name, {"stateChangeRequests": [{"action": "Stop", "uid": uid}]})

    def _run(self):
        while not self._closed.wait(0.25):
            with suppress(ApiError, *NO_ANSWER):
                machines, instances = self.listed(self.machines), self.listed(self.instances)
                pods = self._kubernetes.pods(self._namespace, "kubevirt.io=virt-launcher")
                by_owner = {pod["metadata"]["ownerReferences"][0]["uid"]: pod for pod in pods}
                for instance in instances.values():
                    self._sync_instance(instance, by_owner.get(instance["metadata"]["uid"]))
                for name, each in machines.items():
                    self._sync_machine(each, instances.get(name))

    def _sync_machine(self, machine, instance):
        name, spec, status = machine["metadata"]["name"], machine["spec"], machine.get("status", {})
        assert not {"running", "runStrategy"} <= spec.keys(), "KubeVirt refuses both together"
        strategy = spec.get("runStrategy") or ("Always" if spec.get("running") else "Halted")
        first, *later = status.get("stateChangeRequests") or [{}]
        asked, stops = (
            first.get("action"),
            instance and instance["metadata"]["uid"] == first.get("uid"),
        )
        changed = status.get("runStrategy") != strategy
        if instance and (strategy == "Halted" or stops):
            self._kubernetes.request("DELETE", f"{self.instances}/{name}")
        elif not instance and (
            strategy in ("Always", "Once")
            or (strategy != "Halted" and asked == "Start")
            or (strategy == "RerunOnFailure" and changed)
        ):
            template = spec["template"]
            own = {"name": name, "finalizers": [_FINALIZER], "ownerReferences": _owned_by(machine)}
            kind = {"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance"}
            made = {"metadata": template.get("metadata", {}) | own, "spec": template["spec"]}
            self._kubernetes.request("POST", self.instances, kind | made)
        started = instance and "deletionTimestamp" not in instance["metadata"]
        if started if asked == "Start" else asked and not stops:
            version = machine["metadata"]["resourceVersion"]
            self._set_status(name, {"stateChangeRequests": later or None}, resourceVersion=version)
        if changed:
            self._set_status(name, {"runStrategy": strategy})

    def _sync_instance(self, instance, pod):
        metadata, request = instance["metadata"], self._kubernetes.request
        path, status = f"{self.instances}/{metadata['name']}", instance.get("status", {})
        if "deletionTimestamp" in metadata:
            if metadata["name"] in self.slow_guests:
                return
            if pod:
                request("DELETE", path_of(pod))
            else:
                request("PATCH", path, {"metadata": {"finalizers": None}})
        elif not status:
            request("POST", f"/api/v1/namespaces/{self._namespace}/pods", _launcher(instance))
            request("PATCH", path, {"status": {"phase": "Scheduling"}})
        elif pod and pod["status"]["phase"] == "Running" and status["phase"] == "Scheduling":
            status = {"phase": "Running", "nodeName": pod["spec"]["nodeName"]}
            request("PATCH", path, {"status": status})

    def _set_status(self, name, status, **metadata):
        patch = {"metadata": metadata, "status": status}
        self._kubernetes.request("PATCH", f"{self.machines}/{name}/status", patch)


def _owned_by(owner):
    named = {key: owner["metadata"][key] for key in ("name", "uid")}
    return [{"apiVersion": "kubevirt.io/v1", "kind": owner["kind"], "controller": True, **named}]


def _launcher(instance):
    metadata, domain = instance["metadata"], instance["spec"]["domain"]
    devices = (*domain["devices"]["gpus"], *domain["devices"]["hostDevices"])
    counts = Counter([KVM, *(device["deviceName"] for device in devices)])
    limits = {name: str(count) for name, count in counts.items()}
    resources = {"requests": domain["resources"]["requests"] | limits, "limits": limits}
    labels = {"kubevirt.io": "virt-launcher", "kubevirt.io/created-by": metadata["uid"]}
    annotations = {"kubevirt.io/domain": metadata["name"]}
    return {
        "metadata": {
            "generateName": f"virt-launcher-{metadata['name']}-",
            "labels": metadata.get("labels", {}) | labels,
            "annotations": metadata.get("annotations", {}) | annotations,
            "ownerReferences": _owned_by(instance),
        },
        "spec": {
            "containers": [{"name": "compute", "image": BUSYBOX, "resources": resources}],
            "nodeSelector": SCHEDULABLE,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 60,
        },
    }
