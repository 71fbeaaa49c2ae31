"""The chart as it is installed: every program in its own pod, on a real kubelet.

Relays stand in for kube-proxy. Each leads to a Ready pod that its Service selects.
"""

import json
import ssl
import subprocess
import threading
import urllib.request
from contextlib import suppress

import psutil

import tidelane
from harness.installation import CHART, H100, POOL_LABEL, pod
from harness.kubernetes import BRIDGE, BUSYBOX, ROOT
from harness.kubernetes_calls import ApiError
from harness.live import until
from tidelane.host.listening import free_port
from tidelane.model.errors import TidelaneError

# Speaks to its agent as tidelane.torch does, so that this suite needs no PyTorch.
TRAINER = """
import json, os, socket, time
while True:
    line = socket.socket(socket.AF_UNIX)
    try:
        line.connect(os.environ["TIDELANE_CONTROL"] + "/socket")
        line.send(b'{"state_mib": 64}\\n')
        print("connected", flush=True)
        for order in line.makefile():
            print(goal := json.loads(order)["goal"], flush=True)
            line.send(json.dumps({"reached": goal, "state_mib": 64}).encode() + b"\\n")
    except OSError:
        time.sleep(0.2)
"""
CHAT = {
    "type": "service",
    "name": "chat",
    "run": "echo ok > /tmp/health; exec httpd -f -h /tmp -p $PORT",
    "gpu": 1,
    "grace": "1s",
    "deadline": "2m",
}
TRAINER_NAME = "team@kubernetes/trainer"
RELEASE = (ROOT / "testbeds/upgrade/releases.txt").read_text().split()[-1]
HOME = "/api/v1/namespaces/tidelane"


class ChartPods:
    def __init__(self, kubernetes):
        self.kubernetes, self.ca_file = kubernetes, kubernetes.folder / "tidelane-ca.crt"
        self._server_port, self._gateway_port = free_port(), free_port()
        self.url = f"https://127.0.0.1:{self._server_port}"
        self._targets, self._closed = {}, threading.Event()
        self._routing = threading.Thread(target=self._follow_services)

    def __enter__(self):
        self._routing.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._routing.join()

    def unpack_release(self, commit):
        """Before the node starts, which then has its image. Returns its chart."""
        (folder := self.kubernetes.folder / "released").mkdir()
        return unpack_chart(commit, folder)

    def start_bare_cluster(self, gpus, device_nodes=False, controllers=(), labels=None):
        """One that has never heard of Tidelane."""
        needed = ("daemonset", "serviceaccount", "root-ca-cert-publisher")
        self.kubernetes.start_scheduler()
        self.kubernetes.start_controllers(*needed, *controllers)
        self.kubernetes.start_node(gpus, H100 | (labels or {}), device_nodes)
        self._gpus = gpus

    def start_cluster(self, gpus, device_nodes=False):
        self.start_bare_cluster(gpus, device_nodes, labels={POOL_LABEL: "kubernetes"})
        self.kubernetes.add_namespace("team", {POOL_LABEL: "kubernetes"})
        self.kubernetes.add_namespace("tidelane")

    def helm(self, *verb, chart=CHART, **values):
        arguments = ("tidelane", chart, "--namespace=tidelane", "-f-")
        given = json.dumps(self.values(**values))
        return self.kubernetes.run("helm", *verb, *arguments, input=given).stdout

    def values(self, image=BUSYBOX, server=None, **more):
        """What the chart must be told of this test bed."""
        repository, tag = image.split(":")
        api = {"KUBERNETES_SERVICE_HOST": BRIDGE, "KUBERNETES_SERVICE_PORT": self.kubernetes.port}
        small = {"resources": {"requests": {"cpu": "50m"}}}
        own = {"url": f"https://{BRIDGE}:7420", "storage": {"size": ""}}
        return {
            "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
            "extraEnv": [{"name": name, "value": str(value)} for name, value in api.items()],
            "server": {**own, **small, **(server or {})},
            "gateway": {"replicas": 1, "url": f"https://127.0.0.1:{self._gateway_port}", **small},
            "webhook": {"replicas": 1},
            "agent": {"emulateGpus": f"H100:{self._gpus}"},
            **more,
        }

    def pods(self, part):
        return self.kubernetes.pods("tidelane", f"app.kubernetes.io/component={part}")

    def until(self, condition, within=240):
        """The server may be away meanwhile."""

        def holds():
            with suppress(TidelaneError):
                if answer := condition():
                    return answer
            self._closed.wait(0.3)
            return None

        return until(holds, within)

    def await_rollout(self, image=BUSYBOX):
        def done(each):
            return is_ready(each) and each["spec"]["containers"][0]["image"] == image

        for part in ("server", "webhook", "gateway", "agent"):
            self.until(lambda part=part: (pods := self.pods(part)) and all(map(done, pods)))
        self.until(lambda: len(self._targets) == 3)

    @property
    def authority(self):
        return self.kubernetes.request("GET", f"{HOME}/configmaps/tidelane-ca")["data"]["ca.crt"]

    def new_token(self):
        inside = ("exec", "-n", "tidelane", "service/tidelane-server", "--", "tidelane")
        made = ("token", "create", "--user=ada", "--role=admin")
        return self.kubernetes.run("kubectl", *inside, *made).stdout.strip()

    def log_in(self, monkeypatch):
        self.ca_file.write_text(self.authority)
        monkeypatch.setenv("TIDELANE_CA_FILE", str(self.ca_file))
        self.token = self.new_token()
        self.client = tidelane.Client(self.url, self.token)
        return self.client

    def start_trainer(self):
        """Returns its pid."""
        trainer = pod("trainer", offload="torch")
        trainer["spec"]["containers"][0]["command"] = ["python", "-c", TRAINER, "the-trainer"]
        self.kubernetes.request("POST", "/api/v1/namespaces/team/pods", trainer)
        self.until(lambda: self.client.describe(TRAINER_NAME).state == "running")
        self.until(lambda: b"connected" in b"".join(self.client.logs(TRAINER_NAME)))
        return self.pid_of("the-trainer")

    def pid_of(self, argument):
        node = psutil.Process(self.kubernetes.processes["node"].pid)
        (pid,) = (p.pid for p in node.children(recursive=True) if argument in _words(p))
        return pid

    def chat_answers(self):
        url = f"https://127.0.0.1:{self._gateway_port}/ada/chat/health"
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {self.token}"})
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.ca_file))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        with suppress(OSError), opener.open(request, timeout=20) as response:
            return response.read() == b"ok\n"

    def _follow_services(self):
        while not self._closed.wait(0.5):
            for part in ("server", "gateway", "webhook"):
                with suppress(ApiError):
                    self._route(part)

    def _route(self, part):
        kubernetes = self.kubernetes
        service = kubernetes.request("GET", f"{HOME}/services/tidelane-{part}")["spec"]
        selector = ",".join(map("=".join, service["selector"].items()))
        found = [p["status"]["podIP"] for p in kubernetes.pods("tidelane", selector) if is_ready(p)]
        if not found or self._targets.get(part) in found:
            return
        port, address, own = {
            "server": (self._server_port, "127.0.0.1", 7420),
            "gateway": (self._gateway_port, "127.0.0.1", 7421),
            "webhook": (443, service["clusterIP"], 8443),
        }[part]
        for relay in {
            f"to-{port}",
            f"from-{port}",
            f"{part}-service",
        } & kubernetes.processes.keys():
            kubernetes.kill(relay)
        target = f"{found[0]}:{own}"
        kubernetes.reach_node_at(port, address, target)
        if part == "server":
            inside = ("socat", "TCP-LISTEN:7420,fork,reuseaddr", f"TCP:{target}")
            kubernetes.start("server-service", *kubernetes.on_node, *inside)
        self._targets[part] = found[0]


def unpack_chart(commit, folder):
    """With its source."""
    packed = subprocess.check_output(["git", "archive", commit, "src", "deploy"], cwd=ROOT)
    subprocess.run(["tar", "--extract"], input=packed, cwd=folder, check=True)
    return folder / CHART.relative_to(ROOT)


def is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def _words(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
