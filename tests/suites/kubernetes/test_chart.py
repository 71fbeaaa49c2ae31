"""The chart as it is installed: every program in its own pod, on a real kubelet.

The test bed has no DNS or kube-proxy, so relays lead from each Service's callers to its pod.
"""

import json
import ssl
import urllib.request

import psutil
import pytest

import tidelane
from harness.installation import CHART, H100, POOL_LABEL, pod
from harness.kubernetes import BRIDGE, BUSYBOX, Kubernetes
from harness.live import is_stopped, until
from tidelane.host.listening import free_port
from tidelane.model.errors import TidelaneError

# Speaks to its agent as tidelane.torch does, so that this suite needs no PyTorch.
TRAINER = """
import json, os, signal, socket
line = socket.socket(socket.AF_UNIX)
line.connect(os.environ["TIDELANE_CONTROL"] + "/socket")
line.send(b'{"state_mib": 64}\\n')
print("connected", flush=True)
for order in line.makefile():
    print(goal := json.loads(order)["goal"], flush=True)
    line.send(json.dumps({"reached": goal, "state_mib": 64}).encode() + b"\\n")
signal.pause()
"""
REPLICA = "echo ok > /tmp/health; exec httpd -f -h /tmp -p $PORT"


def helm(kubernetes, verb, gateway_port, delivery="variable"):
    repository, tag = BUSYBOX.split(":")
    api = {"KUBERNETES_SERVICE_HOST": BRIDGE, "KUBERNETES_SERVICE_PORT": str(kubernetes.port)}
    small = {"resources": {"requests": {"cpu": "100m"}}}
    values = {
        "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
        "extraEnv": [{"name": name, "value": value} for name, value in api.items()],
        "server": {"url": f"https://{BRIDGE}:7420", "storage": {"size": ""}, **small},
        "gateway": {"replicas": 1, "url": f"https://127.0.0.1:{gateway_port}", **small},
        "webhook": {"replicas": 1},
        "agent": {"emulateGpus": "H100:1"},
        "gpuDelivery": delivery,
    }
    arguments = ("tidelane", CHART, "--namespace=tidelane", "-f-")
    return kubernetes.run("helm", *verb, *arguments, input=json.dumps(values)).stdout


def address_of(kubernetes, part):
    def ready():
        for each in kubernetes.pods("tidelane", f"app.kubernetes.io/component={part}"):
            if all(c["ready"] for c in each["status"].get("containerStatuses", [{"ready": False}])):
                return each["status"].get("podIP")
        return None

    return until(ready, 180)


@pytest.mark.timeout(600)
def test_install_use_and_uninstall(tmp_path, monkeypatch):
    with Kubernetes(service_accounts=True, thrifty=True) as kubernetes:
        kubernetes.start_scheduler()
        kubernetes.start_controllers("daemonset", "serviceaccount", "root-ca-cert-publisher")
        kubernetes.start_node(1, {POOL_LABEL: "kubernetes", **H100}, device_nodes=True)
        kubernetes.add_namespace("team", {POOL_LABEL: "kubernetes"})
        server_port, gateway_port = free_port(), free_port()

        helm(kubernetes, ["install", "--create-namespace"], gateway_port)

        server = f"{address_of(kubernetes, 'server')}:7420"
        inside = ("socat", "TCP-LISTEN:7420,fork", f"TCP:{server}")
        kubernetes.start("server-service", *kubernetes.on_node, *inside)
        kubernetes.reach_node_at(server_port, target=server)
        kubernetes.reach_node_at(gateway_port, target=f"{address_of(kubernetes, 'gateway')}:7421")
        service = kubernetes.request("GET", "/api/v1/namespaces/tidelane/services/tidelane-webhook")
        webhook = f"{address_of(kubernetes, 'webhook')}:8443"
        kubernetes.reach_node_at(443, service["spec"]["clusterIP"], webhook)
        in_server = ("exec", "-n", "tidelane", "deploy/tidelane-server", "--", "tidelane")
        made = kubernetes.run(
            "kubectl", *in_server, "token", "create", "--user=ada", "--role=admin"
        )
        token = made.stdout.strip()
        with pytest.raises(TidelaneError, match="not trusted"):
            tidelane.Client(f"https://127.0.0.1:{server_port}", token).workloads()
        shown = kubernetes.request("GET", "/api/v1/namespaces/tidelane/configmaps/tidelane-ca")
        (ca_file := tmp_path / "ca.crt").write_text(authority := shown["data"]["ca.crt"])
        monkeypatch.setenv("TIDELANE_CA_FILE", str(ca_file))
        client = tidelane.Client(f"https://127.0.0.1:{server_port}", token)

        trainer = pod("trainer", offload="torch")
        trainer["spec"]["containers"][0]["command"] = ["python", "-c", TRAINER, "the-trainer"]
        kubernetes.request("POST", "/api/v1/namespaces/team/pods", trainer)
        name = "team@kubernetes/trainer"
        until(lambda: [w for w in client.workloads() if w.state == "running"], 120)
        until(lambda: b"connected" in b"".join(client.logs(name)), 60)
        node = psutil.Process(kubernetes.processes["node"].pid)
        (pid,) = (p.pid for p in node.children(recursive=True) if "the-trainer" in words(p))

        client.pause(name)
        until(lambda: is_stopped(pid))
        client.resume(name)
        until(lambda: client.describe(name).state == "running" and not is_stopped(pid))

        client.apply(
            [
                {
                    "type": "service",
                    "name": "chat",
                    "run": REPLICA,
                    "gpu": 1,
                    "grace": "1s",
                    "deadline": "2m",
                }
            ]
        )
        until(lambda: client.describe("chat").ready, 120)
        assert client.describe(name).state == "offloaded", client.describe(name)
        until(lambda: answer(f"{client.describe('chat').url}/health", token, ca_file) == b"ok\n")
        client.cancel("chat")
        until(lambda: client.describe(name).state == "running", 60)
        until(lambda: b"run" in b"".join(client.logs(name)).partition(b"offload")[2])

        upgraded = helm(kubernetes, ["upgrade", "--dry-run=server"], gateway_port)
        assert json.dumps(authority) in upgraded

        kubernetes.request("POST", "/api/v1/namespaces/team/pods", pod("gated", queue="absent"))

        # From a whole node's holder to the device plug-in, under the running trainer.
        (holder,) = kubernetes.pods("tidelane-work", "tidelane.dev/holder")
        helm(kubernetes, ["upgrade"], gateway_port, "kubelet")
        rollout = ("rollout", "status", "daemonset/tidelane-agent", "--timeout=110s")
        kubernetes.run("kubectl", "-n", "tidelane", *rollout)
        client.pause(name)
        until(lambda: is_stopped(pid), 60)
        client.cancel(name)
        client.submit({"name": "next", "run": "ls /dev; sleep 600", "gpu": 1, "grace": "1s"})
        until(lambda: b"nvidia0" in b"".join(client.logs("next")), 120)
        assert kubernetes.pods("tidelane-work", "tidelane.dev/holder") == [holder]

        kubernetes.run("helm", "uninstall", "tidelane", "--namespace=tidelane")

        assert kubernetes.pods("team") == kubernetes.pods("tidelane-work") == []


def words(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def answer(url, token, ca_file):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    checking = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca_file))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), checking)
    try:
        with opener.open(request, timeout=60) as response:
            return response.read()
    except OSError:
        return b""


def test_the_optional_parts_render(kubernetes):
    options = "serviceMonitor.enabled=true,openshift=true,work.hostNetwork=true"

    rendered = kubernetes.run("helm", "template", CHART, f"--set={options}").stdout

    assert "kind: ServiceMonitor" in rendered
    assert "securitycontextconstraints" in rendered
    assert "runAsUser: 10001" not in rendered
    assert "http://" not in rendered.replace("http://$host:7422", "")


def test_tls_can_be_left_to_a_mesh_and_a_further_cluster_trusts_what_it_is_given(kubernetes):
    def render(options):
        return kubernetes.run("helm", "template", CHART, f"--set={options}", check=False)

    plain = render("tls.enabled=false").stdout
    further = render("tls.enabled=false,server.enabled=false,server.url=https://far,server.ca=PEM")

    assert "--advertise-url=http://release-name-server.default.svc:7420" in plain
    assert "TIDELANE_CA_FILE" not in plain
    assert 'server.crt: "PEM"' in further.stdout
    assert further.stdout.count("TIDELANE_CA_FILE, value: /var/run/tidelane-ca/server.crt") == 2
    assert "Write https://, or set tls.enabled=false" in render("server.url=http://far").stderr
