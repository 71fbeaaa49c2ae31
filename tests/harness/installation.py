"""The Helm chart in a test cluster, with its programs run as processes under its own accounts."""

import json
import subprocess
import sys
import threading
from contextlib import suppress

from harness.kubernetes import BUSYBOX, REAL_NODE, ROOT
from harness.kubernetes_calls import NO_ANSWER, ApiError
from harness.live import until
from tidelane.host.listening import free_port

CHART = ROOT / "deploy/helm/tidelane"
POOL_LABEL = "tidelane.dev/pool"
H100 = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
TIDELANE = (sys.executable, "-m", "tidelane")


class Installation:
    """One pool. Its release and namespace have its name, and users' pods go in `NAME-team`.

    `live` must have a server. Everything that this starts ends with `live`.
    """

    def __init__(self, kubernetes, live, name, api_url=None, values=None, **pool):
        self.kubernetes, self.live, self.name = kubernetes, live, name
        self.team, self.work = f"{name}-team", f"{name}-work"
        self.nodes, self._agents = [], {}
        self._prefix = pool.get("node_prefix", "")
        self._closed = threading.Event()
        self._by_kubelet = ["--by-kubelet"] * ((values or {}).get("gpuDelivery") == "kubelet")
        kubernetes.ensure_started("scheduler")
        self._install(values or {})
        self._start_webhook()
        kubernetes.add_namespace(self.team, {POOL_LABEL: name})
        token = kubernetes.token(name, f"{name}-server")
        self.pool = {
            "type": "pool",
            "name": name,
            "provider": "kubernetes",
            "kubeconfig": str(kubernetes.write_kubeconfig(f"{name}-server", token, api_url)),
            "namespace": self.work,
            **pool,
        }
        live.client.apply([self.pool])
        until(self._webhook_is_called)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        for pod in self.kubernetes.pods(self.team) + self.kubernetes.pods(self.work):
            self.remove(pod)

    def add_node(self, name, gpus=8, labels=None, taints=(), flags=()):
        """An API-only node with a real agent. Its pods show as running, and nothing runs them."""
        self.kubernetes.add_node(
            name, gpus, {POOL_LABEL: self.name, **H100, **(labels or {})}, taints
        )
        self.nodes.append(name)
        threading.Thread(target=self._stand_in_for_kubelet, args=[name], daemon=True).start()
        self.start_agent(name, gpus, *flags)

    def add_real_node(self, gpus):
        kubernetes, port = self.kubernetes, free_port()
        kubernetes.start_node(gpus, {POOL_LABEL: self.name, **H100}, bool(self._by_kubelet))
        if self._by_kubelet:
            self._start_device_plugin()
        kubernetes.let_node_reach(int(self.live.access["url"].rpartition(":")[2]))
        kubernetes.reach_node_at(port)
        flags = (f"--port={port}", f"--pod-logs={kubernetes.folder}/log/pods", *self._by_kubelet)
        self.start_agent(REAL_NODE, gpus, *flags, inside=kubernetes.on_node)

    def home_of(self, node):
        return self.kubernetes.folder / f"{self.name}-{node}"

    def agent_token(self, node, account="agent", audience="tidelane"):
        bound = {"apiVersion": "v1", "kind": "Node", "name": node}
        name = f"{self.name}-{account}"
        return self.kubernetes.token(self.name, name, audiences=[audience], boundObjectRef=bound)

    def start_agent(self, node, gpus, *flags, inside=()):
        """As the DaemonSet does: join with the pod's identity, and then run."""
        kubernetes, home = self.kubernetes, self.home_of(node)
        home.mkdir(exist_ok=True)
        (home / "identity").write_text(self.agent_token(node))
        token = kubernetes.token(self.name, f"{self.name}-agent")
        kubeconfig = kubernetes.write_kubeconfig(f"{self.name}-agent", token)
        env = self.live.env | {"TIDELANE_HOME": str(home), "KUBECONFIG": str(kubeconfig)}
        join = (f"--url={self.live.access['url']}", f"--token-file={home}/identity")
        command = (*TIDELANE, "kubernetes", "join", f"--pool={self.name}", *join)
        subprocess.run(command, env=env, check=True, timeout=90)
        own = (f"--node={node}", f"--pool={self.name}", f"--namespace={self.work}")
        devices = f"--emulate-gpus=H100:{gpus}" if gpus else "--no-gpus"
        more = (f"--node-prefix={self._prefix}", devices, *flags)
        self._agents[node] = (*inside, *TIDELANE, "kubernetes", "agent", *own, *more), env
        self.restart_agent(node)

    def restart_agent(self, node):
        command, env = self._agents[node]
        with (self.live.folder / f"{node}.log").open("a") as log:
            agent = subprocess.Popen(
                command, env=env, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.live.processes[node] = agent
        assert agent.stdout.readline(), self.live.output(node)

    def create(self, name, gpus=1, run="sleep 600", queue="default", spec=None, **annotations):
        """A user's pod. Keywords become its annotations."""
        path = f"/api/v1/namespaces/{self.team}/pods"
        return self.kubernetes.request(
            "POST", path, pod(name, gpus, run, queue, spec, **annotations)
        )

    def pod(self, name):
        with suppress(ApiError):
            return self.kubernetes.request("GET", f"/api/v1/namespaces/{self.team}/pods/{name}")

    def running(self, name):
        until(lambda: self.pod(name)["status"]["phase"] == "Running", 60)
        return self.pod(name)

    def holders(self):
        return self.kubernetes.pods(self.work, "tidelane.dev/holder")

    def made(self):
        """The pods of Tidelane specs."""
        return self.kubernetes.pods(self.work, "tidelane.dev/made-by")

    def events(self, name):
        path = f"/api/v1/namespaces/{self.team}/events?fieldSelector=involvedObject.name={name}"
        return "\n".join(
            event["message"] for event in self.kubernetes.request("GET", path)["items"]
        )

    def remove(self, pod):
        """At once, and not a later pod of its name."""
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
        with suppress(ApiError):
            self.kubernetes.request("DELETE", path_of(pod), options)

    def finish(self, pod, code=0):
        """What a kubelet would report of a pod on an API-only node."""
        state = {"terminated": {"exitCode": code}}
        ended = {"name": "main", "state": state, "image": BUSYBOX, "imageID": "", "ready": False}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [ended]}
        self.kubernetes.request("PATCH", f"{path_of(pod)}/status", {"status": status})

    def _install(self, values):
        repository, tag = BUSYBOX.split(":")
        authority = self.kubernetes.authority.cert_pem.bytes().decode()
        values = {
            "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
            "pool": {"name": self.name},
            "workNamespace": self.work,
            "gpuDelivery": "variable",  # API-only nodes can have no device plug-in.
            "server": {"enabled": False, "url": self.live.access["url"]},
            "tls": {"enabled": False, "source": "secrets", "ca": authority},
            "gateway": {"replicas": 0},
            "webhook": {"replicas": 0},
            "agent": {"stateFolder": str(self.home_of(REAL_NODE))},
            **values,
        }
        arguments = (self.name, CHART, f"--namespace={self.name}", "--create-namespace", "-f-")
        unchecked = "--disable-openapi-validation"  # It is slow, and the chart's own test does it.
        self.kubernetes.run("helm", "install", *arguments, unchecked, input=json.dumps(values))

    def _start_webhook(self):
        """Services' addresses are on loopback here, so it listens at that of its own."""
        base, name = f"/api/v1/namespaces/{self.name}", f"{self.name}-webhook"
        own = self.kubernetes.authority.issue_cert(f"{name}.{self.name}.svc")
        own.private_key_and_cert_chain_pem.write_to_path(pem := self.live.folder / f"{name}.pem")
        address = self.kubernetes.request("GET", f"{base}/services/{name}")["spec"]["clusterIP"]
        self.live.start(
            name,
            *("kubernetes", "webhook", f"--listen={address}", "--port=443"),
            *(f"--tls-cert={pem}", f"--tls-key={pem}"),
            f"--agent-home={self.home_of(REAL_NODE)}",
            *self._by_kubelet,
        )

    def _start_device_plugin(self):
        kubernetes, account = self.kubernetes, f"{self.name}-agent"
        kubeconfig = kubernetes.write_kubeconfig(account, kubernetes.token(self.name, account))
        self.home_of(REAL_NODE).mkdir(exist_ok=True)
        self.live.start(
            "device-plugin",
            *("kubernetes", "device-plugin", f"--node={REAL_NODE}", f"--pool={self.name}"),
            *(f"--namespace={self.work}", f"--kubelet-root={kubernetes.kubelet_root}"),
            env={"TIDELANE_HOME": str(self.home_of(REAL_NODE)), "KUBECONFIG": str(kubeconfig)},
        )
        kubernetes.await_resource("node", "tidelane.dev/gpu")

    def _webhook_is_called(self):
        with suppress(ApiError):
            path = f"/api/v1/namespaces/{self.team}/pods?dryRun=All"
            return self.kubernetes.request("POST", path, pod("probe"))["spec"].get(
                "schedulingGates"
            )

    def _stand_in_for_kubelet(self, node):
        kubernetes, running = self.kubernetes, {"phase": "Running", "podIP": "127.0.0.1"}
        for pods in kubernetes.follow(
            f"/api/v1/pods?fieldSelector=spec.nodeName={node}", self._closed
        ):
            for each in pods.values() if node in self.nodes else ():
                with suppress(ApiError, *NO_ANSWER):
                    if "deletionTimestamp" in each["metadata"]:
                        self.remove(each)
                    elif each["status"]["phase"] == "Pending":
                        # With its version, so that a pod that has finished since stays so.
                        seen = {"resourceVersion": each["metadata"]["resourceVersion"]}
                        patch = {"metadata": seen, "status": running}
                        kubernetes.request("PATCH", f"{path_of(each)}/status", patch)


def pod(name, gpus=1, run="sleep 600", queue="default", spec=None, **annotations):
    """A pod as users write them, with the one label."""
    container = {
        "name": "main",
        "image": BUSYBOX,
        "command": ["sh", "-c", run],
        "resources": {"limits": {"nvidia.com/gpu": str(gpus)}},
    }
    return {
        "metadata": {
            "name": name,
            "labels": {"tidelane.dev/queue": queue} if queue else {},
            "annotations": {
                f"tidelane.dev/{key.replace('_', '-')}": str(value)
                for key, value in annotations.items()
            },
        },
        "spec": {
            "containers": [container],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            **(spec or {}),
        },
    }


def path_of(pod):
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


def seat_of(pod):
    """Its node and devices, or None while it has none."""
    node = pod["spec"].get("nodeName")
    return node and (node, pod["metadata"]["annotations"]["tidelane.dev/devices"])
