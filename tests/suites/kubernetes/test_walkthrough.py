"""docs/walkthroughs/kubernetes.md, on a real kubelet, with a caller that never stops."""

import json
import os
import re
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException

import pytest
import yaml

from harness.chart_pods import ChartPods
from harness.cluster_network import start_kube_proxy
from harness.kubernetes import BIN, BUSYBOX, REAL_NODE, ROOT, Kubernetes
from harness.live import until
from harness.manifests import MODEL_SERVER
from harness.walkthrough import Walkthrough
from tidelane.host.listening import free_port

SERVICE_ADDRESS = "10.88.0.250"
STAND_INS = {
    "vllm.yaml": ["sh", "-c", 'trap exit TERM; python -c "$0" & wait', MODEL_SERVER],
    "train.yaml": ["sh", "-c", "while :; do echo step; sleep 0.2; done"],
}


def fit_to_the_test_bed(examples):
    """No image can be pulled here, and a Service is reached only at an external address."""
    for name, command in STAND_INS.items():
        objects = list(yaml.safe_load_all((examples / name).read_text()))
        for spec in (each.get("spec", {}) for each in objects):
            if "template" in spec:
                spec["template"]["spec"]["containers"][0].update(image=BUSYBOX, command=command)
            elif "ports" in spec:
                spec["externalIPs"] = [SERVICE_ADDRESS]
        (examples / name).write_text(yaml.safe_dump_all(objects))


def ask(port):
    """The pod that answered, or else what went wrong."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        try:
            connection.request("POST", "/v1/completions", "{}")
            answer = connection.getresponse()
            return json.load(answer)["pod"] if answer.status == 200 else answer.status
        except (OSError, HTTPException) as error:
            return error


@contextmanager
def calling(port, answers):
    done = threading.Event()

    def keep_asking():
        while len(answers) < 3000 and not done.wait(0.2):
            answers.append(ask(port))

    (thread := threading.Thread(target=keep_asking)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.timeout(900)
def test_tidelane_comes_and_goes_and_no_request_fails(tmp_path):
    with (
        Kubernetes(service_accounts=True, thrifty=True) as kubernetes,
        ChartPods(kubernetes) as chart,
    ):
        chart.start_bare_cluster(gpus=2, device_nodes=True, controllers=["endpointslice"])
        start_kube_proxy(kubernetes)
        kubernetes.reach_node_at(port := free_port(), target=f"{SERVICE_ADDRESS}:80")
        (tmp_path / "deploy").symlink_to(ROOT / "deploy")
        (tmp_path / "bed.json").write_text(json.dumps(chart.values(gpuDelivery="kubelet")))
        env = {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "HOME": str(tmp_path),
            "USER": "ada",
            "KUBECONFIG": str(kubernetes.kubeconfig),
            "NODE": REAL_NODE,
            "VLLM_URL": f"http://127.0.0.1:{port}",
        }
        forwarded, answers = free_port(), []
        substitutions = {
            '--set image.repository="$REGISTRY/tidelane" --set image.tag=dev': "-f bed.json",
            "127.0.0.1:7420": f"127.0.0.1:{forwarded}",
            "tidelane-server 7420": f"tidelane-server {forwarded}:7420",
        }

        with Walkthrough("kubernetes.md", tmp_path, env, substitutions) as reader:
            fit_to_the_test_bed(tmp_path / "examples/kubernetes")
            reader.through("rollout status")
            until(lambda: isinstance(ask(port), str), 90)
            with calling(port, answers):
                reader.through("tidelane.dev/port")
                reader.through("rollout status")
            reader.through("jq")
            with calling(port, answers):
                reader.finish()

        assert [each for each in answers if not re.match("vllm-", str(each))] == []
        (last,) = kubernetes.pods("prod")
        assert "tidelane" not in json.dumps([last["metadata"], last["spec"]])
