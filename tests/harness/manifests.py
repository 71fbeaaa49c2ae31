"""Manifests in the shape that teams already run them."""

import json
from pathlib import Path

from harness.installation import pod

MODEL_SERVER = Path(__file__).with_name("model_pod.py").read_text()
LWS = "leaderworkerset.sigs.k8s.io/"
QUEUE = {"tidelane.dev/queue": "default"}


def settings(**annotations):
    return pod("", **annotations)["metadata"]["annotations"]


def controller(kind, name, template, labels=QUEUE, annotations=None, **spec):
    """The label and the annotations are on the controller, and none on its pods."""
    template["metadata"] = {"labels": {"app": name}}
    if kind != "Job":
        template["spec"]["restartPolicy"] = "Always"
        spec["selector"] = {"matchLabels": {"app": name}}
    manifest = {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": name, "labels": labels, "annotations": annotations or {}},
        "spec": {"template": template, **spec},
    }
    return json.dumps(manifest)


def model_server(gpus=1):
    """A pod as vLLM's production stack writes it: a named port, and three probes on /health."""
    template = pod("", gpus, spec={"terminationGracePeriodSeconds": 4})
    probe = {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1, "timeoutSeconds": 20}
    template["spec"]["containers"][0].update(
        name="vllm",
        command=["python", "-c", MODEL_SERVER],
        ports=[{"name": "container-port", "containerPort": 8000}],
        startupProbe={**probe, "failureThreshold": 60},
        livenessProbe=probe,
        readinessProbe=probe,
    )
    return template


def service(name, address):
    ports = [{"port": 80, "targetPort": "container-port"}]
    spec = {"selector": {"app": name}, "ports": ports, "externalIPs": [address]}
    return json.dumps(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}
    )
