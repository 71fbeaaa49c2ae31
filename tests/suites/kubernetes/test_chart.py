"""The chart with its defaults, from install to uninstall, on a real kubelet."""

import pytest

import tidelane
from harness.chart_pods import CHAT, TRAINER_NAME, ChartPods, is_ready
from harness.installation import pod
from harness.kubernetes import Kubernetes
from harness.live import is_stopped, until
from harness.manifests import controller, model_server, settings
from tidelane.model.errors import TidelaneError


def start_a_labelled_deployment(chart):
    kubernetes, marks = chart.kubernetes, settings(port=8000, gpu_memory="40GiB")
    chart.client.apply([{"type": "grant", "name": "serving", "to": ["*"], "online": True}])
    kubernetes.apply(controller("Deployment", "vllm", model_server(), annotations=marks), "-nteam")
    chart.until(lambda: any(map(is_ready, kubernetes.pods("team", "app=vllm"))))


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
        start_a_labelled_deployment(chart)

        kubernetes.run("helm", "uninstall", "tidelane", "--namespace=tidelane")

        (ordinary,) = until(lambda: kubernetes.pods("team"))  # The Deployment's next pod.
        assert "nvidia.com/gpu" in ordinary["spec"]["containers"][0]["resources"]["limits"]
        assert kubernetes.pods("tidelane-work") == []
