"""The chart with its defaults, from install to uninstall, on a real kubelet."""

from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

import tidelane
from harness.chart_pods import CHAT, TRAINER_NAME, ChartPods, is_ready
from harness.installation import pod
from harness.kubernetes import Kubernetes
from harness.live import is_stopped, until
from harness.manifests import MODEL_SERVER, controller, model_server, settings
from tidelane.host.listening import free_port
from tidelane.model.errors import TidelaneError


def lend_from_a_deployment(chart):
    """The agent diverts the port from inside its own pod, with only the chart's capabilities."""
    kubernetes, marks = chart.kubernetes, settings(port=8000, gpu_memory="40GiB")
    chart.client.apply([{"type": "grant", "name": "serving", "to": ["*"], "online": True}])
    kubernetes.apply(controller("Deployment", "vllm", model_server(), annotations=marks), "-nteam")
    (server,) = chart.until(lambda: list(filter(is_ready, kubernetes.pods("team", "app=vllm"))))
    kubernetes.reach_node_at(port := free_port(), target=f"{server['status']['podIP']}:8000")
    borrower = pod("borrower", gpu_memory="30GiB")
    borrower["spec"]["containers"][0]["command"] = ["sh", "-c", "sleep 600; :", "the-borrower"]
    kubernetes.request("POST", "/api/v1/namespaces/team/pods", borrower)
    chart.until(lambda: chart.client.describe("team@kubernetes/borrower").state == "running")
    pid = chart.pid_of("the-borrower")
    until(lambda: not is_stopped(pid))

    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as caller:
        caller.request("POST", "/v1/completions", '{"hold": true}')
        until(lambda: is_stopped(pid))
        Path(f"/proc/{chart.pid_of(MODEL_SERVER)}/root/tmp/go").touch()
        assert caller.getresponse().status == 200
    until(lambda: not is_stopped(pid))


@pytest.mark.timeout(600)
def test_install_use_and_uninstall(monkeypatch):
    with (
        Kubernetes(service_accounts=True, thrifty=True) as kubernetes,
        ChartPods(kubernetes) as chart,
    ):
        name = TRAINER_NAME
        chart.start_cluster(gpus=1, device_nodes=True)

        chart.helm("install", gpuDelivery="variable")
        chart.await_rollout()

        with pytest.raises(TidelaneError, match="not trusted"):
            tidelane.Client(chart.url, "tl_unsent").workloads()
        client = chart.log_in(monkeypatch)
        pid, authority = chart.start_trainer(), chart.authority

        client.pause(name)
        until(lambda: is_stopped(pid))
        client.resume(name)
        until(lambda: client.describe(name).state == "running" and not is_stopped(pid))

        client.apply([CHAT])
        until(lambda: client.describe("chat").ready, 120)
        assert client.describe(name).state == "offloaded", client.describe(name)
        until(chart.chat_answers)
        client.cancel("chat")
        until(lambda: client.describe(name).state == "running", 60)
        until(lambda: b"run" in b"".join(client.logs(name)).partition(b"offload")[2])

        kubernetes.request("POST", "/api/v1/namespaces/team/pods", pod("gated", queue="absent"))

        # From a whole node's holder to the device plug-in, under the running trainer.
        (holder,) = kubernetes.pods("tidelane-work", "tidelane.dev/holder")
        chart.helm("upgrade", gpuDelivery="kubelet")
        rollout = ("rollout", "status", "daemonset/tidelane-agent", "--timeout=110s")
        kubernetes.run("kubectl", "-n", "tidelane", *rollout)
        client.pause(name)
        until(lambda: is_stopped(pid), 60)
        client.cancel(name)
        client.submit({"name": "next", "run": "ls /dev; sleep 600", "gpu": 1, "grace": "1s"})
        until(lambda: b"nvidia0" in b"".join(client.logs("next")), 120)
        assert kubernetes.pods("tidelane-work", "tidelane.dev/holder") == [holder]
        assert chart.authority == authority
        assert "gpu-delivery: kubelet" in chart.helm("upgrade", "--dry-run=server")

        client.cancel("next")
        lend_from_a_deployment(chart)

        kubernetes.run("helm", "uninstall", "tidelane", "--namespace=tidelane")

        (ordinary,) = until(lambda: kubernetes.pods("team"))  # The Deployment's next pod.
        assert "nvidia.com/gpu" in ordinary["spec"]["containers"][0]["resources"]["limits"]
        assert kubernetes.pods("tidelane-work") == []
